// The two torch functions that the fake CANN needs and that have no Python binding.
#include <c10/core/AllocatorConfig.h>
#include <c10/core/TensorImpl.h>

// torch's CUDA build and torch_npu register the same allocator setting, which aborts the process.
extern "C" void forget_cuda_allocator_settings() {
  c10::CachingAllocator::AcceleratorAllocatorConfig::getMutableKeys().clear();
}

// Makes a tensor promote types as a Python number does.
extern "C" void mark_as_number(c10::TensorImpl *tensor) { tensor->set_wrapped_number(true); }
