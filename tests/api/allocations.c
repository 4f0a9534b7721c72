/* The library's own allocations on the host, which the linker routes through this file. */
#include <malloc.h>

#include "tests/mx/operand.h"

static _Thread_local struct {
    bool watching;
    int until_failure; /* negative for never */
    int live;
} heap;

// NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names
void *__real_malloc(size_t bytes);
void *__real_aligned_alloc(size_t alignment, size_t bytes);
void __real_free(void *memory);

static bool grant(void) {
    if (heap.watching && heap.until_failure-- == 0)
        return false;
    heap.live += heap.watching;
    return true;
}

void *__wrap_malloc(size_t bytes) {
    return grant() ? __real_malloc(bytes) : NULL;
}

void *__wrap_aligned_alloc(size_t alignment, size_t bytes) {
    return grant() ? __real_aligned_alloc(alignment, bytes) : NULL;
}

void __wrap_free(void *memory) {
    heap.live -= heap.watching && memory;
    __real_free(memory);
}
// NOLINTEND(bugprone-reserved-identifier)

/* Fails the first allocation of `call`, then the second, and so on until it needs no more. */
static void fail_each(const char *name, softdot_status (*call)(void), const array *output) {
    for (int index = 0;; index++) {
        describe("%s, allocation %d", name, index);
        heap.until_failure = index;
        heap.watching = true;
        const softdot_status status = call();
        heap.watching = false;
        CHECK(heap.live == 0, "%d allocations were not freed", heap.live);
        heap.live = 0;
        if (heap.until_failure >= 0) {
            CHECK_OK(status);
            CHECK(index > 0, "the call allocates nothing");
            return;
        }
        CHECK(status == SOFTDOT_ERROR_OUT_OF_MEMORY, "the status is %d", status);
        if (output)
            check_unchanged(output);
    }
}

static softdot_status create_and_destroy(void) {
    softdot_context *ctx = target;
    const softdot_status status = softdot_create("cpu", NULL, &ctx);
    CHECK((status == SOFTDOT_OK) == (ctx != NULL), "the context contradicts the status");
    softdot_destroy(ctx);
    return status;
}

static softdot_status alloc_and_free(void) {
    void *memory;
    const softdot_status status = softdot_alloc(target, 100, &memory);
    return status == SOFTDOT_OK ? softdot_free(target, memory) : status;
}

static softdot_operand input;
static softdot_tensor output;
static softdot_softmax_options options;

static softdot_status softmax(void) {
    return softdot_softmax(target, &input.elements, &output, &options, NULL);
}

static softdot_status backward(void) {
    return softdot_softmax_backward(target, &input.elements, &input.elements, &output, &options,
                                    NULL);
}

static softdot_status dot(void) {
    return softdot_scaled_dot(target, &input, &input, &output, NULL, NULL);
}

static void every_allocation_can_fail(void) {
    fail_each("softdot_create", create_and_destroy, NULL);
    fail_each("softdot_alloc", alloc_and_free, NULL);
    const struct {
        const char *name;
        softdot_status (*call)(void);
        int axis, causal;
    } calls[] = {{"rows", softmax, 1, 0},
                 {"columns", softmax, 0, 0},
                 {"causal", softmax, 1, 1},
                 {"backward", backward, 0, 0},
                 {"dot", dot, 0, 0}};
    operand x = make_operand(SOFTDOT_F32, SHAPE(300, 300), DENSE, false, INPUT);
    fill_operand(&x);
    input = upload_operand(&x);
    for (int i = 0; i < COUNT(calls); i++) {
        array y = make_array(SOFTDOT_F32, SHAPE(300, 300), DENSE, OUTPUT);
        output = upload(&y);
        options = (softdot_softmax_options){sizeof options, calls[i].axis, .scale = 1,
                                            .causal = calls[i].causal};
        fail_each(calls[i].name, calls[i].call, &y);
        free_array(&y);
    }
    free_operand(&x);
}

/* mallinfo2 also sees what hwloc and OpenMP allocate. */
static void contexts_leave_nothing_behind(void) {
    CHECK_OK(create_and_destroy());
    const size_t before = mallinfo2().uordblks;
    heap.until_failure = -1;
    heap.watching = true;
    for (int round = 0; round < 10000; round++)
        if (!CHECK_OK(create_and_destroy()))
            break;
    heap.watching = false;
    CHECK(heap.live == 0 && mallinfo2().uordblks <= before + 4096,
          "%d allocations remain, and the heap went from %zu to %zu bytes", heap.live, before,
          mallinfo2().uordblks);
}

const test_case allocation_cases[] = {CASE(every_allocation_can_fail),
                                      CASE(contexts_leave_nothing_behind), END_OF_CASES};
