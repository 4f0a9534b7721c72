/* Selection, caps, dry runs and workspaces. */
#include "tests/harness/array.h"

static void check_not_created(const char *backend, const softdot_context_options *options,
                              softdot_status expected, const char *words) {
    softdot_context *ctx = target;
    describe("softdot_create(\"%s\")", backend);
    CHECK(softdot_create(backend, options, &ctx) == expected && !ctx, "the status is not %d",
          expected);
    CHECK(strstr(softdot_last_error(), words), "\"%s\" lacks \"%s\"", softdot_last_error(), words);
}

static void check_described(const char *backend, const softdot_context_options *options,
                            const char *words) {
    softdot_context *ctx;
    if (CHECK_OK(softdot_create(backend, options, &ctx)))
        CHECK(strstr(softdot_describe(ctx), words), "\"%s\" lacks \"%s\"", softdot_describe(ctx),
              words);
    softdot_destroy(ctx);
}

static void listed_devices_open(void) {
    const int count = softdot_device_count();
    CHECK(count >= (golden ? 2 : 1) && strcmp(softdot_device_name(0), "cpu") == 0,
          "there are %d devices", count);
    CHECK(!softdot_device_name(count) && !softdot_device_name(-1),
          "a name for a device that is not there");
    for (int i = 0; i < count; i++)
        check_described(softdot_device_name(i), NULL, softdot_device_name(i));
    check_described("auto", NULL, softdot_device_name(count > 1));
    check_described(NULL, NULL, softdot_device_name(count > 1));
}

static void absent_backends_say_why(void) {
    const char *const malformed[] = {
        "", "gpu", "CPU", "cuda:", "cuda:-1", "cuda:1x", "cuda:99999999999"};
    for (int i = 0; i < COUNT(malformed); i++)
        check_not_created(malformed[i], NULL, SOFTDOT_ERROR_ARGUMENT, "must be \"auto\", \"cpu\"");
#ifdef SD_HAVE_CUDA
    const char *cause = softdot_device_count() > 1 ? "last cuda device is" : "NVIDIA driver";
#else
    const char *cause = "this build of softdot has no cuda backend";
#endif
    check_not_created("cuda:999", NULL, SOFTDOT_ERROR_UNAVAILABLE, cause);
}

static void variables_and_options_set_caps(void) {
    const char *const variables[][3] = {{"SOFTDOT_BACKEND", "cpu", "cpu:"},
                                        {"SOFTDOT_MAX_ISA", "portable", "portable"},
                                        {"SOFTDOT_NUM_THREADS", "1", "1 thread"},
                                        {"SOFTDOT_CUBLAS", "0", "cpu:"}};
    for (int i = 0; i < COUNT(variables); i++) {
        setenv(variables[i][0], "nonsense", 1);
        check_not_created("auto", NULL, SOFTDOT_ERROR_ARGUMENT, variables[i][0]);
        setenv(variables[i][0], variables[i][1], 1);
        check_described("auto", NULL, variables[i][2]);
    }
    setenv("SOFTDOT_MAX_ISA", "nonsense", 1);
    softdot_context_options options = SOFTDOT_CONTEXT_OPTIONS_INIT;
    options.max_isa = "portable";
    check_described("cpu", &options, "portable");
    for (int i = 0; i < COUNT(variables); i++)
        unsetenv(variables[i][0]);

    options.max_isa = "Portable";
    check_described("cpu", &options, "portable");
    options.max_isa = "AVX-512-VNNI";
    check_described("cpu", &options, "cpu:");
    options.max_isa = "avx5";
    check_not_created("cpu", &options, SOFTDOT_ERROR_ARGUMENT, "options.max_isa is \"avx5\"");
    options.max_isa = NULL;

    options.max_arch = "SM_80";
    if (golden)
        check_described("cuda", &options, "sm80");
    options.max_arch = "sm70";
    check_not_created("cpu", &options, SOFTDOT_ERROR_ARGUMENT, "options.max_arch is \"sm70\"");
    options.max_arch = NULL;
    options.threads = -1;
    check_not_created("cpu", &options, SOFTDOT_ERROR_ARGUMENT, "options.threads is -1");
    options.size = 0;
    check_not_created("cpu", &options, SOFTDOT_ERROR_ARGUMENT, "SOFTDOT_CONTEXT_OPTIONS_INIT");
}

static void auto_runs_where_the_data_lives(void) {
    softdot_context *ctx;
    CHECK_OK(softdot_create("auto", NULL, &ctx));
    array x = make_array(SOFTDOT_F32, SHAPE(1, 2), DENSE, INPUT);
    set_value(&x, 0, 3);
    set_value(&x, 1, 3);
    const softdot_tensor views[] = {upload(&x), x.view};
    for (int i = 0; i < 2; i++) {
        softdot_plan plan;
        const softdot_exec exec = dry_run(&plan);
        CHECK_OK(softdot_softmax(ctx, &views[i], &views[i], NULL, &exec));
        CHECK(strcmp(plan.backend, golden && i == 0 ? "cuda:0" : "cpu") == 0, "it runs on %s",
              plan.backend);
        CHECK_OK(softdot_softmax(ctx, &views[i], &views[i], NULL, NULL));
    }
    CHECK(get_value(&x, 0) == 0.5, "the host's result is %g", get_value(&x, 0));
    check_unchanged(&x); /* the target's copy has come to the same result */
    if (golden)
        CHECK(softdot_softmax(ctx, &views[0], &views[1], NULL, NULL) == SOFTDOT_ERROR_LOCATION,
              "a mix ran");
    free_array(&x);
    softdot_destroy(ctx);
}

typedef struct loan {
    void *memory;
    int requests;
    size_t bytes;
} loan;

static void *lend(void *allocator, size_t bytes) {
    loan *l = allocator;
    l->requests++, l->bytes = bytes;
    return l->memory;
}

static void a_callers_workspace_is_enough(void) {
    const shape s = SHAPE(3000000);
    array x = make_array(SOFTDOT_F32, s, DENSE, INPUT),
          y = make_array(SOFTDOT_F32, s, DENSE, OUTPUT);
    for (int64_t i = 0; i < x.count; i++)
        set_value(&x, i, random_normal());
    const softdot_tensor from = upload(&x), to = upload(&y);
    softdot_plan plan;
    softdot_exec exec = dry_run(&plan);
    CHECK_OK(softdot_softmax(target, &from, &to, NULL, &exec));
    CHECK(plan.workspace_bytes > 0, "%s needs no workspace", plan.kernel);
    check_unchanged(&y);

    array workspace =
        make_array(SOFTDOT_INT8, SHAPE((int64_t)plan.workspace_bytes), SHIFTED, OUTPUT);
    exec = (softdot_exec){sizeof exec, .workspace = from.data,
                          .workspace_bytes = plan.workspace_bytes};
    CHECK(softdot_softmax(target, &from, &to, NULL, &exec) == SOFTDOT_ERROR_ARGUMENT,
          "x served as workspace");
    exec.workspace = upload(&workspace).data;
    exec.workspace_bytes--;
    CHECK(softdot_softmax(target, &from, &to, NULL, &exec) == SOFTDOT_ERROR_ARGUMENT &&
              strstr(softdot_last_error(), "exec.workspace_bytes"),
          "a short workspace was accepted");
    check_unchanged(&y);

    loan none = {NULL, 0, 0}, enough = {exec.workspace, 0, 0};
    softdot_exec lent = {sizeof lent, .allocate = lend, .allocator = &none};
    CHECK(softdot_softmax(target, &from, &to, NULL, &lent) == SOFTDOT_ERROR_OUT_OF_MEMORY,
          "an allocator's refusal was ignored");
    check_unchanged(&y);
    lent.allocator = &enough;
    CHECK_OK(softdot_softmax(target, &from, &to, NULL, &lent));
    CHECK(enough.requests == 1 && enough.bytes == plan.workspace_bytes,
          "the allocator had %d requests, the last for %zu bytes", enough.requests, enough.bytes);

    exec.workspace_bytes++;
    CHECK_OK(softdot_softmax(target, &from, &to, NULL, &exec));
    download(&workspace);
    CHECK(get_code(&workspace, 255) != OUTPUT || get_code(&workspace, 256) != OUTPUT,
          "the workspace is unused");
    download(&y);
    CHECK_OK(softdot_softmax(target, &from, &to, NULL, NULL));
    check_unchanged(&y);
    free_array(&workspace);
    free_array(&y);
    free_array(&x);
}

const test_case context_cases[] = {
    CASE(listed_devices_open),
    CASE(absent_backends_say_why),
    CASE(variables_and_options_set_caps),
    CASE(auto_runs_where_the_data_lives),
    CASE(a_callers_workspace_is_enough),
    END_OF_CASES,
};
