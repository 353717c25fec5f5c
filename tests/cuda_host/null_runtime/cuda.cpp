// The calls of CUDA and cuBLAS whose answers matter. Each declares only the first parameters, which it uses.
#include "null_runtime.hpp"

#include <dlfcn.h>
#include <driver_types.h>
#include <sys/mman.h>

#include <chrono>
#include <cstring>
#include <map>
#include <mutex>
#include <thread>

namespace null_runtime {
namespace {

struct Stream {
  int device;
  int priority;
};

struct Block {
  std::size_t size;
  int device;
  cudaMemoryType type;
};

struct State {
  std::mutex mutex;
  std::vector<Call> calls;
  std::map<const void*, Stream> streams;
  std::map<const char*, Block> blocks;
};

/// Never destroyed, since LibTorch makes calls until the process ends.
State& state() {
  static auto* const only = new State;
  return *only;
}

constexpr std::size_t memory_bytes = std::size_t{80} << 30;
thread_local int current_device = 0;
thread_local void* launch_stream = nullptr;

template <class T>
int answer(T* place, T value) {
  if (place != nullptr) *place = value;
  return cudaSuccess;
}

int new_handle(void** handle) { return answer<void*>(handle, new char); }

int new_stream(void** stream, int priority) {
  new_handle(stream);
  const std::scoped_lock lock(state().mutex);
  state().streams[*stream] = {current_device, priority};
  return cudaSuccess;
}

int allocate(void** memory, std::size_t size, cudaMemoryType type) {
  *memory =
      ::mmap(nullptr, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  const std::scoped_lock lock(state().mutex);
  state().blocks[static_cast<char*>(*memory)] = {size, current_device, type};
  return cudaSuccess;
}

int launch(const void* stream) {
  record("launch", stream);
  return cudaSuccess;
}

int copy(void* to, const void* from, std::size_t size) {
  std::memmove(to, from, size);
  return cudaSuccess;
}

int fill(void* to, int value, std::size_t size) {
  std::memset(to, value, size);
  return cudaSuccess;
}

int wait_for_streams() {
  while (streams_are_stuck()) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  return cudaSuccess;
}

int attribute(int which) {
  static const std::map<int, int> values{{cudaDevAttrComputeCapabilityMajor, 9},
                                         {cudaDevAttrMultiProcessorCount, 132},
                                         {cudaDevAttrWarpSize, 32},
                                         {cudaDevAttrMaxThreadsPerBlock, 1024},
                                         {cudaDevAttrMaxThreadsPerMultiProcessor, 2048},
                                         {cudaDevAttrMaxSharedMemoryPerBlock, 48 << 10},
                                         {cudaDevAttrMaxSharedMemoryPerBlockOptin, 227 << 10},
                                         {cudaDevAttrMaxSharedMemoryPerMultiprocessor, 228 << 10},
                                         {cudaDevAttrMaxRegistersPerBlock, 1 << 16},
                                         {cudaDevAttrMaxRegistersPerMultiprocessor, 1 << 16},
                                         {cudaDevAttrMaxGridDimX, 0x7fffffff},
                                         {cudaDevAttrMaxGridDimY, 0xffff},
                                         {cudaDevAttrMaxGridDimZ, 0xffff},
                                         {cudaDevAttrClockRate, 1'980'000},
                                         {cudaDevAttrMemoryClockRate, 2'619'000},
                                         {cudaDevAttrGlobalMemoryBusWidth, 5120}};
  return values.contains(which) ? values.at(which) : 0;
}

}  // namespace

void record(const char* name, const void* stream, int peer, std::size_t count) {
  const std::scoped_lock lock(state().mutex);
  const auto found = state().streams.find(stream);
  const auto [device, priority] = found != state().streams.end() ? found->second : Stream{-1, 0};
  state().calls.push_back({name, current_device, device, priority, peer, count});
}

std::vector<Call> calls() {
  const std::scoped_lock lock(state().mutex);
  return state().calls;
}

// NOLINTBEGIN(readability-identifier-naming, bugprone-reserved-identifier): the names are NVIDIA's.
extern "C" {

int cudaGetDeviceCount(int* count) { return answer(count, 4); }
int cudaGetDevice(int* device) { return answer(device, current_device); }
int cudaSetDevice(int device) { return answer(&current_device, device); }
int cudaDriverGetVersion(int* version) { return answer(version, 13020); }
int cudaRuntimeGetVersion(int* version) { return answer(version, 13000); }
int cudaDeviceGetAttribute(int* value, int which) { return answer(value, attribute(which)); }

int cudaGetDeviceProperties(cudaDeviceProp* gpu, int device) {
  *gpu = {.name = "NVIDIA H100 (null runtime)", .uuid = {{static_cast<char>(device + 1)}}};
  gpu->totalGlobalMem = memory_bytes;
  gpu->l2CacheSize = 50 << 20;
  gpu->maxBlocksPerMultiProcessor = 32;
  gpu->major = attribute(cudaDevAttrComputeCapabilityMajor);
  gpu->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  gpu->warpSize = attribute(cudaDevAttrWarpSize);
  gpu->maxThreadsPerBlock = gpu->maxThreadsDim[0] = gpu->maxThreadsDim[1] =
      attribute(cudaDevAttrMaxThreadsPerBlock);
  gpu->maxThreadsDim[2] = 64;
  gpu->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  gpu->maxGridSize[0] = attribute(cudaDevAttrMaxGridDimX);
  gpu->maxGridSize[1] = gpu->maxGridSize[2] = attribute(cudaDevAttrMaxGridDimY);
  gpu->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  gpu->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  gpu->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  gpu->regsPerBlock = gpu->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerBlock);
  gpu->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
  return cudaSuccess;
}

int cudaMemGetInfo(std::size_t* free, std::size_t* total) { return answer(free, *total = memory_bytes); }

int cudaMalloc(void** memory, std::size_t size) {
  record("cudaMalloc", nullptr, -1, size);
  return allocate(memory, size, cudaMemoryTypeDevice);
}

int cudaHostAlloc(void** memory, std::size_t size) { return allocate(memory, size, cudaMemoryTypeHost); }

int cudaPointerGetAttributes(cudaPointerAttributes* attributes, const char* pointer) {
  *attributes = {};
  const std::scoped_lock lock(state().mutex);
  const auto after = state().blocks.upper_bound(pointer);
  if (after == state().blocks.begin()) return cudaSuccess;
  if (const auto& [begin, block] = *std::prev(after); pointer < begin + block.size) {
    attributes->type = block.type;
    attributes->device = block.device;
  }
  return cudaSuccess;
}

int cudaMemcpy(void* to, const void* from, std::size_t size) { return copy(to, from, size); }
int cudaMemcpyAsync(void* to, const void* from, std::size_t size) { return copy(to, from, size); }
int cudaMemset(void* to, int value, std::size_t size) { return fill(to, value, size); }
int cudaMemsetAsync(void* to, int value, std::size_t size) { return fill(to, value, size); }

int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return answer(least, 0) + answer(greatest, -5);
}
int cudaStreamCreate(void** stream) { return new_stream(stream, 0); }
int cudaStreamCreateWithFlags(void** stream) { return new_stream(stream, 0); }
int cudaStreamCreateWithPriority(void** stream, unsigned, int priority) {
  return new_stream(stream, priority);
}
int cudaStreamIsCapturing(void*, int* status) { return answer(status, 0); }
int cudaStreamGetCaptureInfo(void*, int* status) { return answer(status, 0); }
int cudaStreamSynchronize() { return wait_for_streams(); }
int cudaDeviceSynchronize() { return wait_for_streams(); }
int cudaEventSynchronize() { return wait_for_streams(); }
int cudaEventQuery() { return streams_are_stuck() ? cudaErrorNotReady : cudaSuccess; }
int cudaEventCreate(void** event) { return new_handle(event); }
int cudaEventCreateWithFlags(void** event) { return new_handle(event); }
int cudaEventElapsedTime(float* milliseconds) { return answer(milliseconds, 1.0F); }

void** __cudaRegisterFatBinary() { return &launch_stream; }
int __cudaGetKernel(void** kernel) { return new_handle(kernel); }
int __cudaPushCallConfiguration(dim3, dim3, std::size_t, void* stream) {
  return answer(&launch_stream, stream);
}
int __cudaLaunchKernel() { return launch(launch_stream); }
int cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks) { return answer(blocks, 2); }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) { return answer(blocks, 2); }

int cudaFuncGetAttributes(cudaFuncAttributes* attributes) {
  *attributes = {};
  attributes->ptxVersion = attributes->binaryVersion = 90;
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  return cudaSuccess;
}

int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                     int* found) {
  *function = ::dlsym(RTLD_DEFAULT, name);
  return answer(found, 0);
}

int cuGetExportTable() { return cudaErrorNotSupported; }
int cuDeviceGet(int* device, int number) { return answer(device, number); }
int cuDeviceGetAttribute(int* value, int which) { return answer(value, attribute(which)); }
int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* active) {
  return answer(flags, 0U) + answer(active, 1);
}
int cuCtxGetCurrent(void** context) { return answer<void*>(context, &state()); }
int cuModuleLoad(void** module) { return new_handle(module); }
int cuModuleLoadData(void** module) { return new_handle(module); }
int cuModuleGetFunction(void** function) { return new_handle(function); }
int cuFuncGetAttribute(int* value, int which) {
  return answer(value, which == 0 ? 1024 : which == 4 ? 32 : 0);
}
int cuPointerGetAttribute(void** value, int, void* pointer) { return answer(value, pointer); }
int cuGetErrorString(int, const char** text) { return answer(text, "an error of the null runtime"); }
int cuLaunchKernel(void*, int, int, int, int, int, int, int, void* stream) { return launch(stream); }

int cublasCreate_v2(void** handle) { return new_handle(handle); }
int cublasLtCreate(void** handle) { return new_handle(handle); }
int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
  return answer(found, 1);
}
}
// NOLINTEND(readability-identifier-naming, bugprone-reserved-identifier)

}  // namespace null_runtime
