#pragma once

namespace lockstep {

/// Who computes a run. Data is shared out among replicas: whole copies of the model.
struct Layout {
  int rank = 0;
  int world_size = 1;
  /// Ranks that hold one model between them (tensor times pipeline parallel size). They get the same batch.
  int ranks_per_replica = 1;
  /// How many consecutive ranks belong to one replica before the next replica's begin. 0 means all of
  /// them; with Megatron's order (tensor, data, pipeline) it is the tensor parallel size.
  int replica_stride = 0;
  /// False only in options whose layout was left out, which a job of several ranks refuses.
  bool is_stated = true;

  int replicas() const { return world_size / ranks_per_replica; }
  int replica() const {
    return rank / (replica_stride > 0 ? replica_stride : ranks_per_replica) % replicas();
  }

  bool operator==(const Layout& other) const {
    return rank == other.rank && world_size == other.world_size &&
           ranks_per_replica == other.ranks_per_replica && replica_stride == other.replica_stride;
  }
};

}  // namespace lockstep
