#include "tests/harness/calls.h"

#include <inttypes.h>

#include "api/context.h"
#include "tests/harness/oracle.h"

int next_round(int round) {
    protect_pages = random_below(2);
    return round + 1;
}

layout any_layout(void) {
    return random_below(2) ? DENSE : (layout)random_below(LAYOUTS);
}

softdot_dtype any_float(void) {
    return ((const softdot_dtype[]){SOFTDOT_F32, SOFTDOT_F16, SOFTDOT_BF16})[random_below(3)];
}

softdot_dtype any_integer(void) {
    return random_below(2) ? SOFTDOT_I32 : SOFTDOT_I64;
}

shape any_rows(int64_t rows) {
    shape s = {0, {0}};
    for (int64_t factor = 2; factor <= 3; factor++)
        if (rows > 0 && rows % factor == 0 && random_below(2))
            s.extent[s.rank++] = factor, rows /= factor;
    s.extent[s.rank++] = rows;
    return s;
}

shape with_last(shape rows, int64_t last) {
    if (last >= 0)
        rows.extent[rows.rank++] = last;
    return rows;
}

array normal_array(softdot_dtype dtype, shape s, layout l, double deviation) {
    array a = make_array(dtype, s, l, INPUT);
    for (int64_t i = 0; i < a.count; i++)
        set_value(&a, i, deviation * random_normal());
    return a;
}

int64_t get_integer(const array *a, int64_t index) {
    const uint64_t code = get_code(a, index);
    return a->view.dtype == SOFTDOT_I32 ? (int32_t)(uint32_t)code : (int64_t)code;
}

int64_t broadcast_index(const array *own, shape full, int64_t index) {
    int64_t source = 0, step = 1;
    for (int back = 1; back <= own->view.rank; back++) {
        const int64_t extent = own->view.shape[own->view.rank - back],
                      whole = full.extent[full.rank - back];
        source += index % whole % extent * step;
        step *= extent, index /= whole;
    }
    return source;
}

const softdot_tensor *optional_view(array *a) {
    static softdot_tensor views[64];
    static int next;
    if (!a->storage)
        return NULL;
    next = (next + 1) % COUNT(views);
    views[next] = upload(a);
    return &views[next];
}

void free_arrays(array *all, int count) {
    for (int i = 0; i < count; i++)
        if (all[i].storage)
            free_array(&all[i]);
}

bool check_element(const char *name, const array *actual, int64_t index, double exact,
                   double bound) {
    return CHECK(oracle_accepts(actual->view.dtype, get_value(actual, index), exact, bound),
                 "%s[%" PRId64 "] is %.9g, not %.9g within %.3g", name, index,
                 get_value(actual, index), exact, bound);
}

void call_in_workspace(any_call *call, const void *arguments) {
    softdot_plan plan;
    softdot_exec exec = dry_run(&plan);
    if (!CHECK_OK(call(arguments, &exec)))
        return;
    note_kernel(plan.kernel);
    array workspace =
        make_array(SOFTDOT_INT8, SHAPE((int64_t)plan.workspace_bytes), SHIFTED, INPUT);
    exec = (softdot_exec){sizeof exec, .workspace = upload(&workspace).data,
                          .workspace_bytes = plan.workspace_bytes};
    CHECK_OK(call(arguments, &exec));
    download(&workspace);
    free_array(&workspace);
}

void shrink_chains(int64_t buffer_bytes, int64_t workspace_bytes) {
    static int64_t usual;
    sd_device *device = target->devices.home;
    usual = usual ? usual : device->buffer_bytes;
    device->buffer_bytes = buffer_bytes ? buffer_bytes : usual;
    device->chain_bytes = workspace_bytes ? workspace_bytes : SD_CHAIN_BYTES;
}
