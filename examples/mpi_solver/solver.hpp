// The Kuramoto-Sivashinsky equation on a ring, u_t = -u u_x - u_xx - u_xxxx, by finite differences. This file
// knows nothing of training.
#pragma once

#include <mpi.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <numbers>
#include <span>
#include <vector>

inline constexpr int subdomain_count = 12, cells = 64;
/// One exchange serves several time steps, each of which uses up two cells of the halo.
inline constexpr int time_steps = 8, halo = 2 * time_steps;

struct Subdomain {
  std::vector<double> u = std::vector<double>(cells);
  std::vector<double> earlier = std::vector<double>(halo + cells + halo);  ///< Before the last advance.

  explicit Subdomain(std::int64_t index) {
    for (int cell = 0; cell < cells; ++cell) {
      const double angle =
          2 * std::numbers::pi * static_cast<double>(index * cells + cell) / (subdomain_count * cells);
      u[cell] = std::sin(47 * angle) + std::cos(58 * angle + 2 * std::sin(5 * angle));
    }
  }

  void fields(auto&& field) { field("u", u); }

  void advance() {
    constexpr double dx = 0.6, dt = 0.01;
    auto now = earlier;
    for (int step = 0; step < time_steps; ++step) {
      std::vector<double> next(now.size() - 4);
      for (std::size_t cell = 0; cell < next.size(); ++cell) {
        const double* v = &now[cell + 2];
        next[cell] = v[0] - dt * ((v[1] + v[0] + v[-1]) * (v[1] - v[-1]) / (6 * dx) +
                                  (v[1] - 2 * v[0] + v[-1]) / (dx * dx) +
                                  (v[2] - 4 * v[1] + 6 * v[0] - 4 * v[-1] + v[-2]) / (dx * dx * dx * dx));
      }
      now = std::move(next);
    }
    u = std::move(now);
  }
};

/// Collective. `own` are this rank's subdomains, from the one numbered `first` on.
inline void advance(std::span<Subdomain> own, int first, const std::function<int(int)>& rank_of) {
  std::vector<MPI_Request> requests;
  for (int index = first; auto& subdomain : own) {
    auto& [u, padded] = subdomain;
    std::ranges::copy(u, padded.begin() + halo);
    const int left = (index + subdomain_count - 1) % subdomain_count, right = (index + 1) % subdomain_count;
    // A tag names the subdomain and the side that receive.
    MPI_Irecv(padded.data(), halo, MPI_DOUBLE, rank_of(left), 2 * index, MPI_COMM_WORLD,
              &requests.emplace_back());
    MPI_Irecv(&padded[halo + cells], halo, MPI_DOUBLE, rank_of(right), 2 * index + 1, MPI_COMM_WORLD,
              &requests.emplace_back());
    MPI_Isend(u.data(), halo, MPI_DOUBLE, rank_of(left), 2 * left + 1, MPI_COMM_WORLD,
              &requests.emplace_back());
    MPI_Isend(&u[cells - halo], halo, MPI_DOUBLE, rank_of(right), 2 * right, MPI_COMM_WORLD,
              &requests.emplace_back());
    ++index;
  }
  MPI_Waitall(static_cast<int>(requests.size()), requests.data(), MPI_STATUSES_IGNORE);
  for (auto& subdomain : own) subdomain.advance();
}
