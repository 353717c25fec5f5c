#include <lockstep/comm/detail/job_store.hpp>
#include <lockstep/comm/detail/placement.hpp>
#include <lockstep/comm/detail/signals.hpp>

#include <atomic>
#include <latch>
#include <thread>

#include "support/errors.hpp"

namespace job_store_test {
using namespace lockstep::detail;
using namespace std::chrono_literals;

/// Counts keys, of which a request may carry many.
class CountingStore : public c10d::PrefixStore {
 public:
  CountingStore(const StorePtr& store, std::atomic<std::size_t>& keys)
      : PrefixStore("job", store), keys_(keys) {}

  using Bytes = std::vector<std::uint8_t>;
  using Keys = std::vector<std::string>;
  Bytes get(const std::string& key) override { return counted(1), PrefixStore::get(key); }
  bool check(const Keys& keys) override { return counted(keys.size()), PrefixStore::check(keys); }
  std::vector<Bytes> multiGet(const Keys& keys) override {
    return counted(keys.size()), PrefixStore::multiGet(keys);
  }
  Bytes compareSet(const std::string& key, const Bytes& expected, const Bytes& desired) override {
    return counted(1), PrefixStore::compareSet(key, expected, desired);
  }

 private:
  void counted(std::size_t keys) { keys_ += keys; }

  std::atomic<std::size_t>& keys_;
};

TEST_CASE("when 1024 clients of the real store stall, the cause takes a few reads for each",
          "[comm][extra]") {
  constexpr int ranks = 1024, frozen = 700;
  make_room_for_sockets({.size = ranks});
  const SigpipeBlock no_sigpipe;
  Endpoint endpoint{.host = loopback_address, .one_host = true};
  const auto server = open_store(endpoint, true, 60s);
  std::atomic<std::size_t> keys_read = 0;
  std::latch connected(ranks);

  std::atomic<int> diagnoses = 0;
  std::string cause;
  {
    std::vector<std::jthread> clients;
    clients.reserve(ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      clients.emplace_back([&, rank] {
        auto own = endpoint;
        const JobStore store(c10::make_intrusive<CountingStore>(open_store(own, false, 60s), keys_read));
        store.publish(rank, {.collectives = {rank == frozen ? 6 : 7}, .activity = "in its loop"});
        connected.arrive_and_wait();
        if (rank == frozen) return;
        if (const auto found =
                list_missing_ranks(store, {.rank = rank, .size = ranks}, ChannelId::host, 7, 3s)) {
          cause = *found;
          ++diagnoses;
        }
        for (std::int64_t beat = 1; diagnoses == 0; ++beat) {
          store.publish(rank, {.heartbeats = beat, .collectives = {7}});
          std::this_thread::sleep_for(250ms);
        }
      });
    }
  }
  CHECK(diagnoses == 1);
  CHECK(keys_read <= 3 * ranks);
  CHECK_THAT(cause, support::Says({"rank 700 is missing", "in its loop, and no longer answering"}));
}

}  // namespace job_store_test
