// The pretend GPUs: their memory, and a scheduler that runs a grid on one CPU thread.
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <csetjmp>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <numeric>
#include <random>
#include <vector>

#include "machine.h"

State state;
Index3 threadIdx, blockIdx, blockDim, gridDim;

namespace {

constexpr size_t LARGE = 1 << 24, PAGE = 1 << 16;
thread_local int device = 0;
struct Allocation { size_t bytes; int device; };
auto& allocations = *new std::map<const char*, Allocation>;  // Tensors outlive static objects.
auto& spare = *new std::multimap<size_t, void*>;  // A dry run keeps blocks, as PyTorch does.
std::mutex allocating;

void* aligned(size_t bytes) { return aligned_alloc(512, bytes / 512 * 512 + 512); }

// A thread of a block is a fiber, which runs until it ends or meets a barrier.
using Kernel = void (*)(void**);
struct Fiber { jmp_buf start, resume; bool exists; char stack[1 << 15]; };
Fiber fibers[1024], *running;
jmp_buf scheduler, faulted;
Kernel kernel;
void** arguments;
const char* fault;
enum Stop { ENDED = 1, AT_BARRIER };

[[noreturn]] void fail(const char* why) {
  fault = why;
  _longjmp(faulted, 1);
}

void fiber_main() {
  _setjmp(running->start);
  kernel(arguments);
  _longjmp(scheduler, ENDED);
}

// setcontext makes a system call, so it is used only to give each fiber its stack.
Stop advance(unsigned thread, bool from_start) {
  threadIdx.x = thread;
  running = &fibers[thread];
  switch (_setjmp(scheduler)) {
    case ENDED: return ENDED;
    case AT_BARRIER: return AT_BARRIER;
  }
  if (running->exists) _longjmp(from_start ? running->start : running->resume, 1);
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {running->stack, 0, sizeof running->stack};
  makecontext(&context, fiber_main, 0);
  running->exists = true;
  setcontext(&context);
  abort();
}

// Thread 0 goes first, so it meets stale shared memory wherever a barrier is missing.
void run_block() {
  Stop stop = advance(0, true);
  if (stop == ENDED) {
    running = nullptr;
    for (threadIdx.x = 1; threadIdx.x < blockDim.x; ++threadIdx.x) kernel(arguments);
    return;
  }
  for (bool first = true;; first = false) {
    for (unsigned thread = 1; thread < blockDim.x; ++thread)
      if (advance(thread, first) != stop) fail("a barrier that some threads skip");
    if (stop == ENDED) return;
    stop = advance(0, false);
  }
}

}  // namespace

extern "C" {

void __syncthreads() {
  if (!running) fail("a barrier that some threads skip");
  if (!_setjmp(running->resume)) _longjmp(scheduler, AT_BARRIER);
}

// Kernels are compiled with -fsanitize=alignment, which calls this.
void __ubsan_handle_type_mismatch_v1(void*, void*) { fail("a misaligned access"); }

int current_device() { return device; }

void set_device(int to, int makes_context) {
  device = to;
  if (makes_context) state.contexts |= 1 << to;
}

// Small blocks start as NaN. Large ones are left untouched, and take no space until they are used.
void* device_malloc(size_t bytes) {
  if (!bytes) return nullptr;
  std::lock_guard lock(allocating);
  auto reused = spare.extract(bytes);
  char* address = static_cast<char*>(reused ? reused.mapped() : aligned(bytes));
  if (bytes < LARGE && !state.dry) memset(address, 0xFF, bytes);
  allocations[address] = {bytes, device};
  state.contexts |= 1 << device;
  ++state.allocations;
  return address;
}

void* pinned_malloc(size_t bytes) {
  char* address = static_cast<char*>(aligned(bytes));
  std::lock_guard lock(allocating);
  allocations[address] = {bytes + 1, PINNED};
  return address;
}

void device_free(void* address) {
  std::lock_guard lock(allocating);
  auto freed = allocations.extract(static_cast<char*>(address));
  if (freed && state.dry) spare.emplace(freed.mapped().bytes, address); else free(address);
}

void device_fill(char* address, int value, size_t bytes) {
  const size_t head = -reinterpret_cast<size_t>(address) % PAGE;
  if (value || bytes < LARGE) return void(memset(address, value, bytes));
  const size_t pages = (bytes - head) / PAGE * PAGE;
  memset(address, 0, head);
  madvise(address + head, pages, MADV_DONTNEED);
  memset(address + head + pages, 0, bytes - head - pages);
}

int device_of(const void* address) {
  std::lock_guard lock(allocating);
  auto after = allocations.upper_bound(static_cast<const char*>(address));
  if (after == allocations.begin()) return -1;
  const auto& [start, allocation] = *--after;
  return address < start + allocation.bytes ? allocation.device : -1;
}

// Returns what went wrong, or null. `sizes` has each argument's bytes, and then a zero.
const char* run_grid(Kernel entry, void** values, const int* sizes, unsigned x, unsigned y,
                     unsigned threads) {
  if (!x || x >> 31 || !y || y >> 16 || !threads || threads > 1024) return "an invalid grid";
  int bytes = 0;
  for (int k = 0; sizes[k]; bytes += (sizes[k++] + 7) / 8 * 8)
    for (int word = 0; word < sizes[k] / 8; ++word)
      if (device_of(static_cast<void**>(values[k])[word]) == 1 - device)
        return "an address on another device";
  if (bytes > 4096) return "more than 4,096 bytes of arguments";
  const size_t all = size_t(x) * y;
  std::vector<size_t> blocks(state.last_blocks ? std::min<size_t>(all, state.last_blocks) : all);
  std::iota(blocks.begin(), blocks.end(), all - blocks.size());
  static std::minstd_rand random;
  std::shuffle(blocks.begin(), blocks.end(), random);
  kernel = entry, arguments = values, gridDim = {x, y, 1}, blockDim = {threads, 1, 1};
  state.contexts |= 1 << device;
  if (_setjmp(faulted)) return fault;
  for (size_t block : blocks) {
    blockIdx = {unsigned(block % x), unsigned(block / x), 0};
    run_block();
  }
  return nullptr;
}

// CuPy's launchKernel. It calls Python from C, since an exception cannot leave a ctypes callback.
void* launcher;
void* PyObject_CallFunction(void*, const char*, ...);
void* launch_kernel(long function, unsigned x, unsigned y, unsigned z, unsigned width,
                    unsigned height, unsigned depth, unsigned, long stream, long values, long) {
  return PyObject_CallFunction(launcher, "l(III)(III)ll", function, x, y, z, width, height, depth,
                               stream, values);
}

}  // extern "C"
