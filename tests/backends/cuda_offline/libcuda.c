// Stands in for NVIDIA's driver library. It runs nothing, but refuses what the driver would.
#include <cuda.h>
#include <stdint.h>

#define ACCEPT(name, ...) \
  CUresult name(__VA_ARGS__) { return CUDA_SUCCESS; }
ACCEPT(cuCtxGetCurrent, CUcontext* context)
ACCEPT(cuCtxSetCurrent, CUcontext context)
ACCEPT(cuCtxGetLimit, size_t* value, CUlimit limit)
ACCEPT(cuCtxSetLimit, CUlimit limit, size_t value)
ACCEPT(cuDeviceGet, CUdevice* device, int ordinal)
ACCEPT(cuDevicePrimaryCtxRetain, CUcontext* context, CUdevice device)
ACCEPT(cuFuncSetAttribute, CUfunction function, CUfunction_attribute attribute, int value)
ACCEPT(cuFuncSetCacheConfig, CUfunction function, CUfunc_cache config)
ACCEPT(cuModuleLoadData, CUmodule* module, const void* image)
ACCEPT(cuModuleGetFunction, CUfunction* function, CUmodule module, const char* name)
ACCEPT(cuPointerGetAttribute, void* data, CUpointer_attribute attribute, CUdeviceptr pointer)

static CUresult unless(int is_wrong) { return is_wrong ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS; }

CUresult cuDriverGetVersion(int* version) { return *version = CUDA_VERSION, CUDA_SUCCESS; }

CUresult cuGetErrorString(CUresult error, const char** text) {
  return *text = "invalid argument", CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return *value = 1 << 20, CUDA_SUCCESS;  // of shared memory, which the tests hold to each card's
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
  return *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0, CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction f, void** given, void** extra) {
  return unless(config->gridDimY > 65535 || config->gridDimZ > 65535 || config->blockDimX > 1024);
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* address, const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  int is_wrong = (uintptr_t)address % 16 != 0;
  for (unsigned i = 0; i < rank; i++)
    is_wrong |= !sizes[i] || box[i] > 256 || (i + 1 < rank && strides[i] % 16);
  return unless(is_wrong);
}
