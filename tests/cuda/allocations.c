/* The library's allocations on a GPU, which the linker routes through this file. */
#include "tests/cuda/workload.h"

static _Thread_local struct {
    int until_failure; /* counted from 1; 0 for never */
    int live;          /* pools and pieces of scratch */
} device_heap;

// NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names
cudaError_t __real_cudaMallocFromPoolAsync(void **memory, size_t bytes, cudaMemPool_t pool,
                                           cudaStream_t stream);
cudaError_t __real_cudaFreeAsync(void *memory, cudaStream_t stream);
cudaError_t __real_cudaMemPoolCreate(cudaMemPool_t *pool,
                                     const struct cudaMemPoolProps *properties);
cudaError_t __real_cudaMemPoolDestroy(cudaMemPool_t pool);

static bool fails_now(void) {
    return device_heap.until_failure > 0 && --device_heap.until_failure == 0;
}

static cudaError_t counted(cudaError_t error, int change) {
    device_heap.live += error == cudaSuccess ? change : 0;
    return error;
}

/* The runtime itself refuses, so that its last error is as it would be. */
cudaError_t __wrap_cudaMallocFromPoolAsync(void **memory, size_t bytes, cudaMemPool_t pool,
                                           cudaStream_t stream) {
    return counted(
        __real_cudaMallocFromPoolAsync(memory, fails_now() ? (size_t)1 << 44 : bytes, pool, stream),
        1);
}

cudaError_t __wrap_cudaFreeAsync(void *memory, cudaStream_t stream) {
    return counted(__real_cudaFreeAsync(memory, stream), -1);
}

cudaError_t __wrap_cudaMemPoolCreate(cudaMemPool_t *pool,
                                     const struct cudaMemPoolProps *properties) {
    return fails_now() ? cudaErrorMemoryAllocation
                       : counted(__real_cudaMemPoolCreate(pool, properties), 1);
}

cudaError_t __wrap_cudaMemPoolDestroy(cudaMemPool_t pool) {
    return counted(__real_cudaMemPoolDestroy(pool), -1);
}
// NOLINTEND(bugprone-reserved-identifier)

/* Each failure is followed by the same call on the same context, until one has no more to fail. */
static void every_allocation_can_fail(void) {
    softdot_context *ctx = open_target(0);
    workload w = make_workload(ctx);
    const int before = device_heap.live;
    int failures = 0;
    for (int call = 0; call < WORKLOAD_CALLS; call++) {
        const uint64_t untouched = checksum_of_outputs(&w);
        for (int index = 1;; index++, failures++) {
            describe("call %d, allocation %d", call, index);
            device_heap.until_failure = index;
            const softdot_status status = queue_call(&w, call);
            if (device_heap.until_failure > 0) {
                CHECK_OK(status);
                break;
            }
            CHECK(status == SOFTDOT_ERROR_OUT_OF_MEMORY, "the status is %d", status);
            CHECK(cudaPeekAtLastError() == cudaSuccess,
                  "the failure is left for the caller to find");
            CHECK(checksum_of_outputs(&w) == untouched, "the failed call wrote");
        }
        device_heap.until_failure = 0;
    }
    CHECK(failures >= 7, "only %d allocations were made", failures);
    check_outputs(&w);
    void *memory = &w;
    CHECK(softdot_alloc(ctx, (size_t)1 << 44, &memory) == SOFTDOT_ERROR_OUT_OF_MEMORY && !memory,
          "16 TiB were there");
    free_workload(&w);
    softdot_destroy(ctx);
    CHECK(device_heap.live == before, "%d allocations were not freed", device_heap.live - before);
}

/* Every hundredth makes its pool. */
static void contexts_leave_nothing_behind(void) {
    workload w = make_workload(target);
    const int before = device_heap.live;
    for (int round = 0; round < 10000; round++) {
        softdot_context *ctx = open_target(0);
        w.ctx = ctx;
        if (round % 100 == 0) {
            CHECK_OK(queue_call(&w, 0));
            CHECK(device_heap.live == before + 1, "the call needs no pool");
        }
        softdot_destroy(ctx);
    }
    CHECK(device_heap.live == before, "%d allocations remain", device_heap.live - before);
    CHECK_CUDA(cudaStreamSynchronize(w.stream));
    free_workload(&w);
}

const test_case gpu_allocation_cases[] = {CASE(every_allocation_can_fail),
                                          CASE(contexts_leave_nothing_behind), END_OF_CASES};
