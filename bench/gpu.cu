/* Timing on a GPU, and what it can do at best. */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#if __has_include(<cublas_v2.h>)
#include <cublas_v2.h>
#define BENCH_HAVE_CUBLAS
#endif

extern "C" {
#include "bench/bench.h"
}
#include "bench/timing.h"

namespace {

cudaEvent_t start_event, stop_event;
void *flush_memory;
size_t flush_bytes;

void check(cudaError_t error) {
    if (error != cudaSuccess)
        fail("CUDA: %s", cudaGetErrorString(error));
}

__global__ void elementwise(float4 *to, const float4 *from, const float4 *other, size_t count) {
    const size_t i = static_cast<size_t>(blockIdx.x) * blockDim.x + threadIdx.x;
    if (i >= count)
        return;
    const float4 a = from[i], b = other ? other[i] : make_float4(1, 1, 1, 1);
    to[i] = make_float4(a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w);
}

} // namespace

void gpu_start(const char *backend) {
    const int device = static_cast<int>(strtol(strchr(backend, ':') + 1, nullptr, 10));
    int l2_bytes = 0;
    check(cudaSetDevice(device));
    check(cudaDeviceGetAttribute(&l2_bytes, cudaDevAttrL2CacheSize, device));
    flush_bytes = 5 * static_cast<size_t>(l2_bytes);
    check(cudaMalloc(&flush_memory, flush_bytes));
    check(cudaEventCreate(&start_event));
    check(cudaEventCreate(&stop_event));
}

double gpu_seconds(contender c) {
    /* The flush also keeps the GPU busy while the host queues the rest. */
    float milliseconds = 0;
    check(cudaMemsetAsync(flush_memory, 0, flush_bytes));
    check(cudaEventRecord(start_event));
    c.run(c.job);
    check(cudaEventRecord(stop_event));
    check(cudaEventSynchronize(stop_event));
    check(cudaEventElapsedTime(&milliseconds, start_event, stop_event));
    return milliseconds * 1e-3;
}

void gpu_memcpy(const void *job) {
    const auto *t = static_cast<const traffic *>(job);
    check(cudaMemcpyAsync(t->to, t->from, t->bytes, cudaMemcpyDeviceToDevice));
}

void gpu_elementwise(const void *job) {
    const auto *t = static_cast<const traffic *>(job);
    const size_t count = t->bytes / sizeof(float4), threads = 256;
    elementwise<<<static_cast<unsigned>((count + threads - 1) / threads), threads>>>(
        static_cast<float4 *>(t->to), static_cast<const float4 *>(t->from),
        static_cast<const float4 *>(t->other), count);
    check(cudaGetLastError());
}

#ifdef BENCH_HAVE_CUBLAS
/* cuBLAS is loaded on use, so that the benchmark starts without it. */
namespace {

cublasHandle_t handle;
cublasStatus_t (*gemm)(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int,
                       const void *, const void *, cudaDataType, int, long long, const void *,
                       cudaDataType, int, long long, const void *, void *, cudaDataType, int,
                       long long, int, cublasComputeType_t, cublasGemmAlgo_t);

} // namespace

bool gpu_has_cublas(void) {
    char name[32];
    snprintf(name, sizeof name, "libcublas.so.%d", CUBLAS_VER_MAJOR);
    void *library = handle ? nullptr : dlopen(name, RTLD_NOW);
    if (library) {
        gemm = reinterpret_cast<decltype(gemm)>(dlsym(library, "cublasGemmStridedBatchedEx"));
        const auto create =
            reinterpret_cast<decltype(&cublasCreate_v2)>(dlsym(library, "cublasCreate_v2"));
        if (!gemm || !create || create(&handle) != CUBLAS_STATUS_SUCCESS)
            handle = nullptr;
    }
    return handle != nullptr;
}

void gpu_cublas(const void *job) {
    const auto *p = static_cast<const product *>(job);
    const int m = static_cast<int>(p->rows), n = static_cast<int>(p->columns),
              k = static_cast<int>(p->depth);
    const float one = 1, zero = 0;
    if (gemm(handle, CUBLAS_OP_T, CUBLAS_OP_N, n, m, k, &one, p->b, CUDA_R_16BF, k, p->columns * k,
             p->a, CUDA_R_16BF, k, p->rows * k, &zero, p->c, CUDA_R_32F, n, p->rows * n, p->batch,
             CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT) != CUBLAS_STATUS_SUCCESS)
        fail("cuBLAS refused the product");
}
#else
bool gpu_has_cublas(void) {
    return false;
}
void gpu_cublas(const void *) {
    fail("this build has no cuBLAS");
}
#endif
