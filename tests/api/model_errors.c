/* Each step of a model, with one argument spoiled at a time, and with no memory to be had. */
#include "tests/api/model_calls.h"
#include "tests/harness/array.h"

#define ROOM (INT64_C(32) << 10)
#define SLOTS 16

typedef enum damage { WRONG_TYPE, NO_DATA, LONGER_OUTPUT, OUTPUT_ON_AN_INPUT, DAMAGES } damage;

static struct {
    char *memory;
    int count, victim;
    damage damage;
    const char *spoiled; /* the victim's name, if the damage applies to it */
} made;

static const softdot_tensor *view(const char *name, bool is_output, softdot_dtype dtype, int rank,
                                  const int64_t *extents) {
    static softdot_tensor views[SLOTS];
    softdot_tensor *t = &views[made.count];
    *t = softdot_contiguous(made.memory + made.count * ROOM, dtype, rank, extents);
    if (made.count++ != made.victim || (made.damage >= LONGER_OUTPUT && !is_output))
        return t;
    made.spoiled = name;
    switch (made.damage) {
    case WRONG_TYPE: t->dtype = SOFTDOT_E8M0; break;
    case NO_DATA: t->data = NULL; break;
    case LONGER_OUTPUT: t->shape[0]++; break;
    default: t->data = made.memory + 64; break;
    }
    return t;
}

static const softdot_operand *operand(const char *name, int rank, const int64_t *extents) {
    static softdot_operand operands[SLOTS];
    softdot_operand *o = &operands[made.count];
    *o = (softdot_operand)SOFTDOT_OPERAND_INIT;
    o->elements = *view(name, false, SOFTDOT_BF16, rank, extents);
    return o;
}

static softdot_status call(int which, int victim, damage d, const softdot_exec *exec) {
    made.count = 0;
    made.victim = victim;
    made.damage = d;
    made.spoiled = NULL;
    return model_call(target, which, &(model_maker){5, 64, 32, 2, view, operand}, exec);
}

static array make_arena(void) {
    array arena = make_array(SOFTDOT_INT8, SHAPE(SLOTS * ROOM), DENSE, OUTPUT);
    made.memory = upload(&arena).data;
    return arena;
}

static void a_spoiled_argument_is_named(void) {
    softdot_plan plan = SOFTDOT_PLAN_INIT;
    const softdot_exec dry = {.size = sizeof dry, .dry_run = &plan};
    array arena = make_arena();
    for (int which = 0; which < MODEL_CALLS; which++) {
        describe("call %d", which);
        CHECK_OK(call(which, -1, 0, &dry));
        for (int i = 0, count = made.count; i < count * DAMAGES; i++) {
            describe("call %d, argument %d, damage %d", which, i / DAMAGES, i % DAMAGES);
            call(which, i / DAMAGES, i % DAMAGES, &dry);
            if (!made.spoiled)
                continue;
            const softdot_status status = call(which, i / DAMAGES, i % DAMAGES, NULL);
            CHECK(status == SOFTDOT_ERROR_ARGUMENT || status == SOFTDOT_ERROR_DTYPE,
                  "with %s spoiled, the status is %d", made.spoiled, status);
            const char *sentence = strchr(softdot_last_error(), ':');
            CHECK(sentence && strstr(sentence, made.spoiled), "\"%s\" lacks \"%s\"",
                  softdot_last_error(), made.spoiled);
        }
        check_unchanged(&arena);
    }
    free_array(&arena);
}

static void *refuse(void *requests, size_t bytes) {
    *(int *)requests += bytes > 0;
    return NULL;
}

static void nothing_is_written_without_memory(void) {
    int requests = 0;
    const softdot_exec exec = {.size = sizeof exec, .allocate = refuse, .allocator = &requests};
    for (int which = 0; which < MODEL_CALLS; which++) {
        describe("call %d", which);
        array arena = make_arena();
        const int before = requests;
        const softdot_status status = call(which, -1, 0, &exec);
        CHECK(status == (requests > before ? SOFTDOT_ERROR_OUT_OF_MEMORY : SOFTDOT_OK),
              "the status is %d: %s", status, softdot_last_error());
        if (requests > before)
            check_unchanged(&arena);
        CHECK_OK(softdot_synchronize(target, NULL));
        free_array(&arena);
    }
    CHECK(requests > MODEL_CALLS / 2, "only %d calls asked for memory", requests);
}

const test_case model_error_cases[] = {CASE(a_spoiled_argument_is_named),
                                       CASE(nothing_is_written_without_memory), END_OF_CASES};
