/* Calls go to the caller's stream, share no scratch, and can be captured. */
#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdatomic.h>

#include "tests/harness/array.h"

#define CHECK_CUDA(call) CHECK((call) == cudaSuccess, "%s", cudaGetErrorString(cudaGetLastError()))
#define ROUNDS 20

typedef struct job {
    array x, y;
    softdot_tensor from, to;
    cudaStream_t stream;
    const softdot_context *ctx;
    bool capture;
} job;

static void queue(const job *j, cudaStream_t stream) {
    softdot_softmax_options options = SOFTDOT_SOFTMAX_OPTIONS_INIT;
    softdot_exec exec = SOFTDOT_EXEC_INIT;
    options.axis = 0;
    exec.stream = stream;
    CHECK_OK(softdot_softmax(j->ctx, &j->from, &j->to, &options, &exec));
}

/* A call that needs scratch. Its serial result is left in the host's copy of y. */
static job make_job(void) {
    const shape s = SHAPE(400000, 8);
    job j = {.x = make_array(SOFTDOT_F32, s, DENSE, INPUT),
             .y = make_array(SOFTDOT_F32, s, DENSE, OUTPUT),
             .ctx = target};
    for (int64_t i = 0; i < j.x.count; i++)
        set_value(&j.x, i, 3 * random_normal());
    j.from = upload(&j.x);
    j.to = upload(&j.y);
    softdot_plan plan;
    const softdot_exec exec = dry_run(&plan);
    const softdot_softmax_options options = {.size = sizeof options, .axis = 0, .scale = 1};
    CHECK_OK(softdot_softmax(target, &j.from, &j.to, &options, &exec));
    CHECK(plan.workspace_bytes > 0, "%s needs no scratch", plan.kernel);
    queue(&j, NULL);
    download(&j.y);
    CHECK_CUDA(cudaStreamCreateWithFlags(&j.stream, cudaStreamNonBlocking));
    return j;
}

static void free_job(job *j) {
    CHECK_CUDA(cudaStreamDestroy(j->stream));
    free_array(&j->x);
    free_array(&j->y);
}

static void clear_output(const job *j) {
    CHECK_CUDA(cudaMemsetAsync(j->to.data, 0, sizeof(float) * (size_t)j->y.count, j->stream));
}

static void *run_job(void *argument) {
    const job *j = argument;
    cudaGraph_t graph = NULL;
    cudaGraphExec_t replay = NULL;
    if (j->capture) {
        CHECK_CUDA(cudaStreamBeginCapture(j->stream, cudaStreamCaptureModeThreadLocal));
        queue(j, j->stream);
        CHECK_CUDA(cudaStreamEndCapture(j->stream, &graph));
        CHECK_CUDA(cudaGraphInstantiate(&replay, graph, 0));
    }
    for (int round = 0; round < ROUNDS; round++) {
        clear_output(j);
        if (j->capture)
            CHECK_CUDA(cudaGraphLaunch(replay, j->stream));
        else
            queue(j, j->stream);
    }
    CHECK_OK(softdot_synchronize(j->ctx, j->stream));
    if (j->capture) {
        CHECK_CUDA(cudaGraphExecDestroy(replay));
        CHECK_CUDA(cudaGraphDestroy(graph));
    }
    return NULL;
}

/* The context is new, so that its pool is made under these conditions too. */
static void run_two_jobs(bool capture) {
    softdot_context *ctx = open_target(0);
    job jobs[2] = {make_job(), make_job()};
    pthread_t threads[2];
    for (int i = 0; i < 2; i++) {
        jobs[i].ctx = ctx;
        jobs[i].capture = capture;
        pthread_create(&threads[i], NULL, run_job, &jobs[i]);
    }
    for (int i = 0; i < 2; i++)
        pthread_join(threads[i], NULL);
    for (int i = 0; i < 2; i++) {
        check_unchanged(&jobs[i].y);
        free_job(&jobs[i]);
    }
    softdot_destroy(ctx);
}

static void two_threads_on_two_streams(void) {
    run_two_jobs(false);
}
static void two_graphs_replayed(void) {
    run_two_jobs(true);
}

static void CUDART_CB wait_at(void *gate) {
    while (!atomic_load((atomic_bool *)gate))
        continue;
}

/* If the call waited for its stream, the gate would never open. */
static void calls_do_not_wait(void) {
    job j = make_job();
    atomic_bool gate = false;
    clear_output(&j);
    CHECK_CUDA(cudaLaunchHostFunc(j.stream, wait_at, &gate));
    queue(&j, j.stream);
    CHECK(cudaStreamQuery(j.stream) == cudaErrorNotReady, "the stream has already finished");
    atomic_store(&gate, true);
    CHECK_OK(softdot_synchronize(target, j.stream));
    check_unchanged(&j.y);
    free_job(&j);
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
    CASE(two_threads_on_two_streams),
    CASE(two_graphs_replayed),
    CASE(calls_do_not_wait),
    CASE(managed_memory_is_the_gpus_and_pinned_is_not),
    END_OF_CASES,
};
