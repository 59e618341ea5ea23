// CANN's C interface. Work that is ordered on a stream is forwarded to Python (driver.py).
// The rest is implemented here: torch_npu calls it under its own locks and from its own threads,
// where waiting for the GIL could deadlock.
#include <pthread.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

// The interpreter that loads this library defines these.
extern "C" int PyGILState_Ensure(), PyGC_Disable(), PyGC_Enable();
extern "C" void PyGILState_Release(int), *PyEval_SaveThread();

namespace {

constexpr int DEVICES = 4, HOST = -1;
constexpr int INVALID_DEVICE = 107001, NO_CONTEXT = 107002, INVALID = 107000, NO_MEMORY = 207001;
constexpr int LAUNCH_FAILED = 361001;
constexpr uint32_t PROGRESS_ONLY = 2;
// A NaN in every float type, and an index far out of range in the wide integer types.
constexpr uint16_t POISON = 0x7fff;

// native.py mirrors these three.
struct Stream { int32_t device, blocked; void *capture; };
struct Event { uint32_t flags, pending; Stream *follows; };
struct Tensor { void *data; int64_t offset, dtype, rank, shape[16], strides[16]; };

struct Copy { Tensor target, source; };
struct Allocation { size_t size; int device; };
// Never destroyed, because torch_npu frees memory from its own static destructors.
auto &allocations = *new std::map<uintptr_t, Allocation>;
std::mutex allocations_mutex;
size_t used[DEVICES];
bool opened[DEVICES];

thread_local int current_device = -1;
thread_local bool dry_run;
thread_local char message[4096];

int fail(int code, const std::string &text) {
  strncpy(message, text.c_str(), sizeof message - 1);
  return code;
}

const char *get_env(const char *name, const char *fallback) {
  const char *value = getenv(name);
  return value ? value : fallback;
}

int get_device_count() {
  std::string visible = get_env("ASCEND_RT_VISIBLE_DEVICES", "0,1");
  return visible.empty() ? 0 : std::min<int>(DEVICES, std::ranges::count(visible, ',') + 1);
}

}  // namespace

extern "C" {

size_t fake_cann_total_memory = strtoull(get_env("FAKE_CANN_MEMORY", "4294967296"), nullptr, 10);
size_t fake_cann_free_count;
bool fake_cann_connected, fake_cann_queue_failed;
std::atomic<int> fake_cann_stream_count;
// With the task queue off, a launch is made to fail in its first call. An error in the last would
// crash torch_npu, which loses the GIL there if its caller holds it, as only kernels.py does.
bool fake_cann_rejects_next_kernel;
// If not negative, the task queue's next kernel fails after this many microseconds.
std::atomic<int> fake_cann_failure_delay = -1;

bool fake_cann_is_queue_thread() {
  thread_local bool is_queue_thread = [] {
    char name[16];
    pthread_getname_np(pthread_self(), name, sizeof name);
    return !strcmp(name, "acl_thread");
  }();
  return is_queue_thread;
}
int fake_cann_launch() {
  int delay = fake_cann_failure_delay.exchange(-1);
  if (delay < 0) return 0;
  usleep(delay);
  return fail(LAUNCH_FAILED, "An injected launch failure");
}

int fake_cann_fail(int code, const char *text) { return fail(code, text); }
void fake_cann_dry_run(bool on) { dry_run = on; }
int fake_cann_unmodelled(const char *name) {
  return fail(INVALID, std::string("The fake CANN does not model ") + name);
}
// Kernels do nothing, which is correct only where Python is going to fill in their results.
int fake_cann_kernel(const char *name) {
  if (std::exchange(fake_cann_rejects_next_kernel, false))
    return fail(LAUNCH_FAILED, "An injected launch failure");
  return dry_run ? 0 : fail(INVALID, std::string("The fake CANN has no reference for ") + name);
}
const char *aclGetRecentErrMsg() {
  thread_local char copy[sizeof message];
  strcpy(copy, message);
  message[0] = 0;
  return copy;
}

// Devices

const char *aclrtGetSocName() { return get_env("FAKE_CANN_SOC", "Ascend910B1"); }
int aclsysGetVersionStr(const char *package, char *version) {
  strcpy(version, strcasecmp(package, "driver") ? "9.1.0" : "25.5.0");
  return 0;
}
// The result's first member is the version string. torch_npu selects some operators by it.
int aclsysGetCANNVersion(int package, char *version) {
  constexpr int kDriver = 7;
  return aclsysGetVersionStr(package == kDriver ? "driver" : "cann", version);
}
int aclrtGetDeviceCount(uint32_t *count) { *count = get_device_count(); return 0; }
int aclrtGetDevice(int *device) {
  if (current_device < 0) return NO_CONTEXT;
  *device = current_device;
  return 0;
}
int aclrtSetDevice(int device) {
  if (device < 0 || device >= get_device_count()) return fail(INVALID_DEVICE, "No such device");
  opened[current_device = device] = true;
  return 0;
}
int aclrtGetCurrentContext(bool **context) {
  if (current_device < 0) return NO_CONTEXT;
  *context = opened + current_device;
  return 0;
}
int aclrtSetCurrentContext(bool *context) { return aclrtSetDevice(context - opened); }
int aclrtGetPrimaryCtxState(int device, uint32_t *, int *active) {
  *active = opened[device];
  return 0;
}
int aclrtGetDeviceResLimit(int, int vector, uint32_t *cores) {
  *cores = vector ? 48 : 24;
  return 0;
}
int aclGetDeviceCapability(uint32_t, int what, int64_t *value) {
  *value = what == 0 ? 24 : what == 1 ? 48 : 192 << 20;  // Cube cores, vector cores, L2 bytes.
  return 0;
}
int aclrtDeviceGetUuid(int device, char *uuid) { memset(uuid, device + 1, 16); return 0; }
int aclrtDeviceCanAccessPeer(int *can) { *can = 1; return 0; }
int aclrtGetDevicesTopo(uint32_t device, uint32_t other, uint64_t *links) {
  if (device == other || std::max(device, other) >= get_device_count()) return INVALID_DEVICE;
  *links = strtoull(get_env("FAKE_CANN_LINKS", "1"), nullptr, 0);
  return 0;
}
int aclrtGetSysParamOpt(int, int64_t *value) { *value = 0; return 0; }

// Memory

static int allocate(void **address, size_t size, int device) {
  std::lock_guard lock(allocations_mutex);
  if (device != HOST && used[device] + size > fake_cann_total_memory)
    return fail(NO_MEMORY, "EL0004: Failed to allocate memory.");
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  *address = mmap(nullptr, size + 1, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (*address == MAP_FAILED) return fail(NO_MEMORY, "The host is out of memory");
  allocations[uintptr_t(*address)] = {size, device};
  if (device == HOST) return 0;
  used[device] += size;
  madvise(*address, size, MADV_HUGEPAGE);
  std::fill_n(static_cast<uint16_t *>(*address), (size + 1) / 2, POISON);
  return 0;
}
int aclrtMalloc(void **address, size_t size) {
  return current_device < 0 ? NO_CONTEXT : allocate(address, size, current_device);
}
int aclrtMallocAlign32(void **address, size_t size) { return aclrtMalloc(address, size); }
int aclrtMallocHost(void **address, size_t size) { return allocate(address, size, HOST); }
int aclrtMallocHostWithCfg(void **address, size_t size) { return allocate(address, size, HOST); }
int aclrtFree(void *address) {
  std::lock_guard lock(allocations_mutex);
  auto node = allocations.extract(uintptr_t(address));
  if (!node) return address ? fail(INVALID, "Freeing memory that is not allocated") : 0;
  auto [size, device] = node.mapped();
  if (device != HOST) used[device] -= size;
  // The range stays mapped and so is never reused: a stale address is recognisable.
  madvise(address, size, MADV_DONTNEED);
  fake_cann_free_count++;
  return 0;
}
int aclrtFreeHost(void *address) { return aclrtFree(address); }
int aclrtGetMemInfo(int, size_t *free, size_t *total) {
  if (current_device < 0) return NO_CONTEXT;
  *total = fake_cann_total_memory;
  *free = *total - std::min(*total, used[current_device]);
  return 0;
}
int aclrtPointerGetAttributes(uintptr_t address, uint32_t *id_and_type) {
  enum { PINNED, ON_DEVICE, UNREGISTERED };
  std::lock_guard lock(allocations_mutex);
  id_and_type[0] = 0, id_and_type[1] = UNREGISTERED;
  auto after = allocations.upper_bound(address);
  if (after == allocations.begin()) return 0;
  auto &[start, allocation] = *--after;
  if (address >= start + allocation.size) return 0;
  id_and_type[0] = std::max(allocation.device, 0);
  id_and_type[1] = allocation.device == HOST ? PINNED : ON_DEVICE;
  return 0;
}
bool fake_cann_is_allocated(uintptr_t address) {
  uint32_t id_and_type[2];
  aclrtPointerGetAttributes(address, id_and_type);
  return id_and_type[1] != 2;
}

// Entry points that Python implements. Each has at most seven arguments, none of them a float.

using Word = uintptr_t;
using Hook = int (*)(Word, Word, Word, Word, Word, Word, Word);
static int call_hook(Hook hook, Word a, Word b, Word c, Word d, Word e, Word f, Word g) {
  if (!fake_cann_connected) return 0;
  if (!fake_cann_is_queue_thread()) return hook(a, b, c, d, e, f, g);
  // Keeps this thread's Python state between calls.
  thread_local void *state = (PyGILState_Ensure(), PyEval_SaveThread());
  // A collection could destroy an event or a graph, which would wait for this thread.
  int gil = PyGILState_Ensure(), was_collecting = PyGC_Disable();
  int code = hook(a, b, c, d, e, f, g);
  if (was_collecting) PyGC_Enable();
  PyGILState_Release(gil);
  fake_cann_queue_failed |= code != 0;
  return code;
}
#define HOOK(name)                                                                    \
  Hook hook_##name;                                                                   \
  static int call_##name(Word a, Word b = 0, Word c = 0, Word d = 0, Word e = 0,      \
                         Word f = 0, Word g = 0) {                                    \
    return call_hook(hook_##name, a, b, c, d, e, f, g);                               \
  }
#define ALIAS(name, hook)                                                           \
  int name(Word a, Word b, Word c, Word d, Word e, Word f, Word g) {                  \
    return call_##hook(a, b, c, d, e, f, g);                                          \
  }
#define FORWARD(name) HOOK(name) ALIAS(name, name)

FORWARD(aclrtMemcpy) FORWARD(aclrtMemset) FORWARD(aclrtMemsetAsync) FORWARD(aclrtMemcpyAsync)
ALIAS(aclrtMemcpyAsyncWithCondition, aclrtMemcpyAsync)
FORWARD(aclrtSynchronizeStream) ALIAS(aclrtSynchronizeStreamWithTimeout, aclrtSynchronizeStream)
FORWARD(aclrtSynchronizeDevice) ALIAS(aclrtSynchronizeDeviceWithTimeout, aclrtSynchronizeDevice)
HOOK(aclrtRecordEvent) HOOK(aclrtSynchronizeEvent) FORWARD(aclrtStreamWaitEvent)
FORWARD(aclrtValueWrite) FORWARD(aclrtValueWait)
FORWARD(aclmdlRICaptureBegin) FORWARD(aclmdlRICaptureEnd)
FORWARD(aclmdlRIExecuteAsync) FORWARD(aclmdlRIDestroy)
FORWARD(aclmdlRICaptureTaskGrpBegin) FORWARD(aclmdlRICaptureTaskGrpEnd)
FORWARD(aclmdlRICaptureTaskUpdateBegin) FORWARD(aclmdlRICaptureTaskUpdateEnd)
FORWARD(HcclGetRootInfo) FORWARD(HcclCommInitRootInfo) FORWARD(HcclCommInitRootInfoConfig)
FORWARD(HcclSend) FORWARD(HcclRecv)
FORWARD(HcclGetCommName) FORWARD(HcclCommDestroy) FORWARD(HcclAllReduce) FORWARD(HcclAllGather)
FORWARD(HcclBroadcast) FORWARD(HcclReduceScatter) HOOK(copy_on_device)

// Streams and events. Handles are never freed, so that Python may keep them as keys.

int aclrtCreateStream(Stream **stream) {
  // After a device's first stream, torch_npu starts a thread that polls every microsecond. It
  // inherits this timer slack, without which it would take a fifth of a core.
  static bool has_stream[DEVICES];
  prctl(PR_SET_TIMERSLACK, std::exchange(has_stream[current_device], true) ? 0 : 5'000'000);
  fake_cann_stream_count++;
  *stream = new Stream{current_device};
  return 0;
}
int aclrtCreateStreamWithConfig(Stream **stream) { return aclrtCreateStream(stream); }
int aclrtStreamQuery(Stream *stream, int *not_ready) { *not_ready = stream->blocked; return 0; }
int aclrtStreamGetId(Word stream, int *id) { *id = stream / sizeof(Stream) & 0xffff; return 0; }
int aclmdlRICaptureGetInfo(Stream *stream, int *active, void **graph) {
  *active = stream && stream->capture;
  if (graph && *active) *graph = stream->capture;
  return 0;
}
int aclmdlRIGetId(Word graph, uint32_t *id) { *id = graph; return 0; }
int aclrtCreateEventWithFlag(Event **event, uint32_t flags) { *event = new Event{flags}; return 0; }
int aclrtCreateEventExWithFlag(Event **event, uint32_t flags) {
  return aclrtCreateEventWithFlag(event, flags);
}
int aclrtRecordEvent(Event *event, Stream *stream) {
  if (event->flags != PROGRESS_ONLY) return call_aclrtRecordEvent(Word(event), Word(stream));
  event->follows = stream;  // The allocators' kind, which they record under their locks.
  return 0;
}
int aclrtQueryEventStatus(Event *event, int *complete) {
  *complete = !(event->follows ? event->follows->blocked : event->pending);
  return 0;
}
int aclrtSynchronizeEvent(Event *event) {
  if (!event->follows) return call_aclrtSynchronizeEvent(Word(event));
  return event->follows->blocked ? call_aclrtSynchronizeStream(Word(event->follows)) : 0;
}
int aclrtEventElapsedTime(float *milliseconds) { *milliseconds = 1; return 0; }

// Copies and casts, which torch_npu launches from inside its own copy code.

Tensor *aclCreateTensor(const int64_t *shape, uint64_t rank, int dtype, const int64_t *strides,
                        int64_t offset, int, const int64_t *, uint64_t, void *data) {
  auto *tensor = new Tensor{data, offset, dtype, std::min<int64_t>(rank, 16)};
  std::copy_n(shape, tensor->rank, tensor->shape);
  if (strides) std::copy_n(strides, tensor->rank, tensor->strides);
  return tensor;
}
int aclDestroyTensor(Tensor *tensor) { delete tensor; return 0; }
int aclnnInplaceCopyGetWorkspaceSize(Tensor *target, Tensor *source, uint64_t *, Copy **executor) {
  *executor = dry_run ? nullptr : new Copy{*target, *source};
  return 0;
}
int aclnnCastGetWorkspaceSize(Tensor *source, int, Tensor *target, uint64_t *, Copy **executor) {
  return aclnnInplaceCopyGetWorkspaceSize(target, source, nullptr, executor);
}
int aclnnInplaceCopy(void *, uint64_t, Copy *executor, Word stream) {
  std::unique_ptr<Copy> copy(executor);
  return copy ? call_copy_on_device(Word(&copy->target), Word(&copy->source), stream) : 0;
}
int aclnnCast(void *, uint64_t, Copy *executor, Word stream) {
  return aclnnInplaceCopy(nullptr, 0, executor, stream);
}
int aclopCompileAndExecute(const char *name) { return fake_cann_kernel(name); }
int aclopCompileAndExecuteV2(const char *name) { return fake_cann_kernel(name); }

// torch_npu releases the GIL while it waits for its task queue, whose thread runs Python here, only
// once it has tried to run a legacy operator. This one fails before it opens a device.
static bool rejects_compile_options;
int aclSetCompileopt() { return rejects_compile_options ? INVALID : 0; }
void fake_cann_try_legacy_operator(void construct(void *), void run(void *), void destroy(void *)) {
  alignas(64) char command[1 << 14];
  construct(command);
  rejects_compile_options = true;
  try {
    run(command);
  } catch (const std::exception &) {
  }
  rejects_compile_options = false;
  destroy(command);
}

// Calls whose effect no test can observe.

#define OPAQUE(name) void *name() { return opened; }
OPAQUE(aclCreateScalar) OPAQUE(aclCreateScalarList) OPAQUE(aclCreateIntArray)
OPAQUE(aclCreateFloatArray) OPAQUE(aclCreateBoolArray) OPAQUE(aclCreateTensorList)
OPAQUE(aclCreateTensorDesc) OPAQUE(aclCreateDataBuffer) OPAQUE(aclopCreateAttr)

#define NO_OP(name) int name() { return 0; }
NO_OP(aclInit) NO_OP(aclFinalize) NO_OP(aclAppLog)
NO_OP(aclrtResetDevice) NO_OP(aclrtDeviceEnablePeerAccess) NO_OP(aclrtSetDeviceSatMode)
NO_OP(aclrtSetSysParamOpt) NO_OP(aclrtCtxSetSysParamOpt) NO_OP(aclrtSetOpWaitTimeout)
NO_OP(aclrtSetOpExecuteTimeOut) NO_OP(aclrtSetOpExecuteTimeOutV2) NO_OP(aclrtGetLastError)
NO_OP(aclrtPeekAtLastError) NO_OP(aclrtDestroyEvent) NO_OP(aclrtDestroyStream)
NO_OP(aclrtDestroyStreamForce) NO_OP(aclrtSetStreamAttribute)
NO_OP(aclrtSetStreamFailureMode) NO_OP(aclrtSetStreamOverflowSwitch)
NO_OP(aclmdlRICaptureThreadExchangeMode) NO_OP(aclmdlInitDump) NO_OP(aclmdlFinalizeDump)
NO_OP(aclDestroyScalar) NO_OP(aclDestroyScalarList) NO_OP(aclDestroyIntArray)
NO_OP(aclDestroyFloatArray) NO_OP(aclDestroyBoolArray) NO_OP(aclDestroyTensorList)
NO_OP(aclDestroyTensorDesc) NO_OP(aclDestroyDataBuffer) NO_OP(aclopDestroyAttr)
NO_OP(aclSetTensorDescName) NO_OP(aclSetTensorFormat) NO_OP(aclSetTensorPlaceMent)
NO_OP(aclSetTensorShape) NO_OP(aclopSetAttrBool) NO_OP(aclopSetAttrDataType)
NO_OP(aclopSetAttrFloat) NO_OP(aclopSetAttrInt) NO_OP(aclopSetAttrString)
NO_OP(aclopSetAttrListBool) NO_OP(aclopSetAttrListFloat) NO_OP(aclopSetAttrListInt)
NO_OP(aclopSetAttrListListInt) NO_OP(MsprofRegisterCallback) NO_OP(MsprofGetHashId)
NO_OP(MsprofReportApi) NO_OP(MsprofSysCycleTime) NO_OP(HcclSetConfig)
NO_OP(HcclGroupStart) NO_OP(HcclGroupEnd) NO_OP(aclDestroyAclOpExecutor)

int HcclGetCommAsyncError(void *, int *error) { *error = 0; return 0; }
uint32_t HcclGetCommConfigCapability() { return 3; }  // Up to and including a chosen name.

}  // extern "C"
