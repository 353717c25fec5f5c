#include "gpu/simulator/memory.hpp"

#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <fmt/format.h>
#include <unistd.h>

#include <bit>
#include <csignal>
#include <cstring>
#include <limits>
#include <memory>
#include <set>
#include <vector>

namespace simulator {
namespace {

constexpr std::uintptr_t device_bit = std::uintptr_t{1} << 62;

void* flip(const void* address) {
  return address == nullptr ? nullptr
                            : std::bit_cast<void*>(std::bit_cast<std::uintptr_t>(address) ^ device_bit);
}

struct Use {
  std::int64_t begin, end;
  Access access;
  Tick tick;
  std::string work;
};

struct Block {
  c10::Storage host;
  std::size_t bytes;
  StreamKey own_stream;
  std::set<StreamKey> recorded{};
  std::vector<Use> uses{};  ///< Those that later ones could still conflict with.
};

struct Memory {
  std::mutex mutex;
  std::size_t in_use = 0;
  std::size_t limit = std::numeric_limits<std::size_t>::max();
  std::map<const char*, std::size_t, std::greater<>> pinned;
};

Memory& memory() { return immortal<Memory>(); }

void free_block(void* context) {
  const std::unique_ptr<Block> block(static_cast<Block*>(context));
  const std::scoped_lock lock(memory().mutex);
  memory().in_use -= block->bytes;
  for (const auto& use : block->uses) {
    const auto stream = use.tick.stream;
    if (stream == block->own_stream || block->recorded.contains(stream) ||
        clock_of(block->own_stream).covers(use.tick))
      continue;
    report_fault(fmt::format("a race: memory of stream {} is freed while {} on stream {} may be using it",
                             block->own_stream.second, use.work, stream.second));
  }
}

Block* block_of(const c10::DataPtr& data) { return data.cast_context<Block>(&free_block); }

struct DeviceMemory final : c10::DeviceAllocator {
  c10::DataPtr allocate(std::size_t bytes) override {
    return block_over({c10::Storage::use_byte_size_t(), static_cast<std::int64_t>(bytes),
                       c10::GetCPUAllocator(), /*resizable=*/true},
                      device_at(-1));
  }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    std::memcpy(flip(to), flip(from), bytes);
  }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override { make_host_wait(clock_of_device(current_device())); }
  void recordStream(const c10::DataPtr& data, c10::Stream stream) override { record_stream(data, stream); }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override { return {}; }
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex) override {}
};

struct PinnedMemory final : c10::Allocator {
  c10::DataPtr allocate(std::size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    const std::scoped_lock lock(memory().mutex);
    if (data != nullptr) memory().pinned[static_cast<char*>(data)] = bytes;
    return {data, data, &release, c10::kCPU};
  }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    std::memcpy(to, from, bytes);
  }
  static void release(void* data) {
    const std::scoped_lock lock(memory().mutex);
    memory().pinned.erase(static_cast<char*>(data));
    c10::free_cpu(data);
  }
};

}  // namespace

c10::Allocator* device_allocator() { return &immortal<DeviceMemory>(); }
c10::Allocator* pinned_allocator() { return &immortal<PinnedMemory>(); }

bool is_pinned(const void* address) {
  const std::scoped_lock lock(memory().mutex);
  const auto block = memory().pinned.lower_bound(static_cast<const char*>(address));
  return block != memory().pinned.end() && address < block->first + block->second;
}

void limit_memory(std::size_t bytes) {
  const std::scoped_lock lock(memory().mutex);
  memory().limit = memory().in_use + bytes;
}

c10::DataPtr block_over(const c10::Storage& host, c10::Device device) {
  make_context(device.index());
  const std::scoped_lock lock(memory().mutex);
  TORCH_CHECK_WITH(OutOfMemoryError, memory().in_use + host.nbytes() <= memory().limit,
                   "CUDA out of memory. Tried to allocate ", host.nbytes(), " bytes (simulated)");
  memory().in_use += host.nbytes();
  return {flip(host.data()), new Block{host, host.nbytes(), key_of(current_stream(device))}, &free_block,
          device};
}

c10::Storage host_storage(const c10::Storage& storage) {
  if (const auto* block = block_of(storage.data_ptr())) return block->host;
  return {c10::Storage::use_byte_size_t(), storage.nbytes(), c10::DataPtr(flip(storage.data()), c10::kCPU)};
}

bool lies_over(const c10::Storage& storage, const c10::Storage& host) {
  return storage.data() == flip(host.data());
}

void note_access(const at::Tensor& tensor, Access access, const c10::Stream& stream, const Clock& clock,
                 std::string_view work) {
  auto* block = block_of(tensor.storage().data_ptr());
  if (block == nullptr || tensor.numel() == 0) return;
  auto last = tensor.storage_offset();
  for (std::int64_t axis = 0; axis < tensor.dim(); ++axis)
    last += (tensor.size(axis) - 1) * tensor.stride(axis);
  Use use{.begin = tensor.storage_offset() * tensor.element_size(),
          .end = (last + 1) * tensor.element_size(),
          .access = access,
          .tick = {key_of(stream), clock.ticks.at(key_of(stream))},
          .work = std::string(work)};

  const auto host = host_clock();
  const std::scoped_lock lock(memory().mutex);
  std::erase_if(block->uses, [&](const Use& earlier) {
    if (host.covers(earlier.tick)) return true;
    if (earlier.end <= use.begin || use.end <= earlier.begin) return false;
    if (earlier.tick.stream == use.tick.stream || clock.covers(earlier.tick)) {
      return use.begin <= earlier.begin && earlier.end <= use.end &&
             (access == Access::write || earlier.access == Access::read);
    }
    if (access == Access::read && earlier.access == Access::read) return false;
    report_fault(fmt::format("a race: {} on stream {} does not wait for {} on stream {}", work, stream.id(),
                             earlier.work, earlier.tick.stream.second));
  });
  block->uses.push_back(std::move(use));
}

void record_stream(const c10::DataPtr& data, const c10::Stream& stream) {
  const std::scoped_lock lock(memory().mutex);
  if (auto* block = block_of(data)) block->recorded.insert(key_of(stream));
}

void catch_host_accesses() {
  struct sigaction action{};
  action.sa_flags = SA_SIGINFO | SA_RESETHAND | SA_NODEFER;
  action.sa_sigaction = [](int signal, siginfo_t* info, void*) {
    // x86 gives no address for one that no process can map.
    const bool on_device = info->si_code == SI_KERNEL ||
                           (info->si_code > 0 && (std::bit_cast<std::uintptr_t>(info->si_addr) & device_bit));
    if (!on_device) std::raise(signal);
    constexpr std::string_view text = "simulated GPU: the host has touched device memory\n";
    [[maybe_unused]] const auto written = ::write(STDERR_FILENO, text.data(), text.size());
    std::_Exit(fault_status);
  };
  ::sigaction(SIGSEGV, &action, nullptr);
}

}  // namespace simulator
