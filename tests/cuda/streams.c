/* Calls go to the caller's stream, share no scratch, can be captured, and leave the caller's CUDA
 * state alone. */
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/cuda/workload.h"

#define ROUNDS 10

/* Clears the outputs before each round, and checks those of the last. */
static void *run_rounds(void *argument) {
    workload *w = argument;
    cudaGraph_t graph = NULL;
    cudaGraphExec_t replay = NULL;
    if (w->captures) {
        CHECK_CUDA(cudaStreamBeginCapture(w->stream, cudaStreamCaptureModeThreadLocal));
        queue_every_call(w);
        CHECK_CUDA(cudaStreamEndCapture(w->stream, &graph));
        CHECK_CUDA(cudaGraphInstantiate(&replay, graph, 0));
    }
    for (int round = 0; round < ROUNDS; round++) {
        clear_outputs(w);
        if (w->captures)
            CHECK_CUDA(cudaGraphLaunch(replay, w->stream));
        else
            queue_every_call(w);
    }
    check_outputs(w);
    if (w->captures) {
        CHECK_CUDA(cudaGraphExecDestroy(replay));
        CHECK_CUDA(cudaGraphDestroy(graph));
    }
    return NULL;
}

/* The context is new, so that its pool is made under these conditions too. */
static void run_in_threads(int count, bool captures) {
    softdot_context *ctx = open_target(0);
    workload each[8];
    pthread_t threads[8];
    for (int i = 0; i < count; i++)
        each[i] = make_workload(ctx);
    for (int i = 0; i < count; i++) {
        each[i].captures = captures;
        pthread_create(&threads[i], NULL, run_rounds, &each[i]);
    }
    for (int i = 0; i < count; i++)
        pthread_join(threads[i], NULL);
    for (int i = 0; i < count; i++)
        free_workload(&each[i]);
    softdot_destroy(ctx);
}

static void eight_threads_share_a_context(void) {
    run_in_threads(8, false);
}

static void two_graphs_replayed(void) {
    run_in_threads(2, true);
}

static void CUDART_CB wait_at(void *gate) {
    while (!atomic_load((atomic_bool *)gate))
        continue;
}

/* If a call waited for its stream or for the device, the gate would never open. */
static void calls_do_not_wait(void) {
    workload w = make_workload(target);
    atomic_bool gate = false;
    CHECK_CUDA(cudaLaunchHostFunc(w.stream, wait_at, &gate));
    queue_every_call(&w);
    CHECK(cudaStreamQuery(w.stream) == cudaErrorNotReady, "the stream has already finished");
    atomic_store(&gate, true);
    check_outputs(&w);
    free_workload(&w);
}

static CUcontext current_context(void) {
    void *address = NULL;
    __typeof__(cuCtxGetCurrent) *get;
    CUcontext current = NULL;
#if CUDART_VERSION >= 12050
    CHECK_CUDA(cudaGetDriverEntryPointByVersion("cuCtxGetCurrent", &address, 12000,
                                                cudaEnableDefault, NULL));
#else
    CHECK_CUDA(cudaGetDriverEntryPoint("cuCtxGetCurrent", &address, cudaEnableDefault, NULL));
#endif
    memcpy(&get, &address, sizeof get);
    CHECK(get(&current) == CUDA_SUCCESS, "the driver does not tell the context");
    return current;
}

static void *queue_from_a_new_thread(void *w) {
    CHECK(current_context() == NULL, "a new thread has a context");
    queue_every_call(w);
    CHECK(current_context() == NULL, "a call left its device current");
    return NULL;
}

/* A thread with no current device must switch, as one does on another GPU. */
static void the_current_device_is_kept(void) {
    workload w = make_workload(target);
    pthread_t thread;
    pthread_create(&thread, NULL, queue_from_a_new_thread, &w);
    pthread_join(thread, NULL);
    check_outputs(&w);
    int devices = 0, current = -1;
    CHECK_CUDA(cudaGetDeviceCount(&devices));
    CHECK_CUDA(cudaSetDevice(devices - 1));
    queue_every_call(&w);
    CHECK_CUDA(cudaGetDevice(&current));
    CHECK(current == devices - 1, "the current device is now %d", current);
    CHECK_CUDA(cudaSetDevice(0));
    check_outputs(&w);
    free_workload(&w);
}

/* The tests share the library's runtime, and so its last error. cudaFuncSetAttribute clears that,
 * so each call gets a new one. */
static void a_callers_error_is_not_reported(void) {
    workload w = make_workload(target);
    for (int call = 0; call < WORKLOAD_CALLS; call++) {
        void *memory;
        cudaMalloc(&memory, (size_t)1 << 50);
        CHECK(cudaPeekAtLastError() == cudaErrorMemoryAllocation, "a petabyte was there");
        CHECK_OK(queue_call(&w, call));
    }
    cudaGetLastError();
    check_outputs(&w);
    free_workload(&w);
}

/* CUDA does not survive a fork. The child must still get its answers from the CPU. */
static void a_forked_child_runs_on_the_cpu(void) {
    softdot_context *ctx;
    CHECK_OK(softdot_create("auto", NULL, &ctx));
    workload w = make_workload(ctx);
    queue_every_call(&w);
    check_outputs(&w);
    const pid_t child = fork();
    if (child == 0) {
        float values[] = {1, 1};
        const softdot_tensor x = softdot_matrix(values, SOFTDOT_F32, 1, 2);
        alarm(60);
        _exit(softdot_softmax(ctx, &x, &x, NULL, NULL) != SOFTDOT_OK || values[1] != 0.5F);
    }
    int status = -1;
    CHECK(waitpid(child, &status, 0) == child && status == 0, "the child ended with status %#x",
          status);
    free_workload(&w);
    softdot_destroy(ctx);
}

static void managed_memory_is_the_gpus_and_pinned_is_not(void) {
    float *managed, *pinned;
    if (!CHECK_CUDA(cudaMallocManaged((void **)&managed, 8, cudaMemAttachGlobal)) ||
        !CHECK_CUDA(cudaMallocHost((void **)&pinned, 8)))
        return;
    managed[0] = managed[1] = 1;
    softdot_tensor x = softdot_matrix(managed, SOFTDOT_F32, 1, 2);
    CHECK_OK(softdot_softmax(target, &x, &x, NULL, NULL));
    CHECK_OK(softdot_synchronize(target, NULL));
    CHECK(managed[1] == 0.5F, "the result is %g", managed[1]);
    x.data = pinned;
    CHECK(softdot_softmax(target, &x, &x, NULL, NULL) == SOFTDOT_ERROR_LOCATION,
          "pinned memory was accepted");
    CHECK_CUDA(cudaFreeHost(pinned));
    CHECK_CUDA(cudaFree(managed));
}

const test_case stream_cases[] = {
    CASE(eight_threads_share_a_context),
    CASE(two_graphs_replayed),
    CASE(calls_do_not_wait),
    CASE(the_current_device_is_kept),
    CASE(a_callers_error_is_not_reported),
    CASE(a_forked_child_runs_on_the_cpu),
    CASE(managed_memory_is_the_gpus_and_pinned_is_not),
    END_OF_CASES,
};
