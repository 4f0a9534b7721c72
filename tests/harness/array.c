#include "tests/harness/array.h"

#include <inttypes.h>
#include <sys/mman.h>
#include <unistd.h>

#include "backends/dtypes.h"
#include "backends/formats.h"
#include "tests/harness/oracle.h"

#define GUARD 256 /* bytes on each side */

static int64_t units_along(const softdot_tensor *t, int d) {
    return d == t->rank - 1 ? sd_units(t->dtype, t->shape[d]) : t->shape[d];
}

/* Sets the strides, and returns the units that they span. */
static int64_t lay_out(softdot_tensor *t, layout l) {
    int64_t span = l == SCATTERED ? 2 : 1;
    for (int position = t->rank - 1; position >= 0; position--) {
        const bool swapped = l == TRANSPOSED && t->rank > 1 && position >= t->rank - 2;
        const int d = swapped ? 2 * t->rank - 3 - position : position;
        t->strides[d] = l == REVERSED ? -span : l == REPEATED ? 0 : span;
        span *= sd_max(units_along(t, d), 1);
        if (l == SCATTERED)
            span += 3;
        if (l == PADDED && position == t->rank - 1)
            span = sd_round_up(span + 1, 16);
    }
    return span;
}

array make_array(softdot_dtype dtype, shape s, layout l, poison fill) {
    array a = {.view = softdot_contiguous(NULL, dtype, s.rank, s.extent), .count = 1, .fill = fill};
    for (int d = 0; d < s.rank; d++)
        a.count *= s.extent[d];
    const int64_t span = lay_out(&a.view, l), unit = sd_unit_bytes(dtype);
    const int64_t first = l == SHIFTED ? 1 : l == SHIFTED_2 ? 2 : l == REVERSED ? span - 1 : 0;
    a.dense = l == DENSE || l == SHIFTED || l == SHIFTED_2;
    a.bytes = (size_t)sd_round_up((span + 2) * unit + GUARD + GUARD, GUARD);
    a.end = a.bytes;
    a.storage = aligned_alloc(GUARD, a.bytes);
    if (!CHECK(a.storage, "cannot allocate %zu bytes", a.bytes))
        exit(EXIT_FAILURE);
    memset(a.storage, (int)fill, a.bytes);
    a.view.data = a.storage + GUARD + first * unit;
    return a;
}

shape shape_of(const array *a) {
    shape s = {a->view.rank, {0}};
    memcpy(s.extent, a->view.shape, sizeof s.extent);
    return s;
}

bool protect_pages;

/* With a protected page on each side. */
static size_t mapped_bytes(const array *a) {
    const int64_t page = sysconf(_SC_PAGESIZE);
    return (size_t)(sd_round_up((int64_t)(a->end - a->begin), page) + 2 * page);
}

static void map_mirror(array *a) {
    const softdot_tensor *t = &a->view;
    const int64_t unit = sd_unit_bytes(t->dtype);
    int64_t low = (unsigned char *)t->data - a->storage, high = low + unit;
    for (int d = 0; d < t->rank; d++)
        *(t->strides[d] < 0 ? &low : &high) += (units_along(t, d) - 1) * t->strides[d] * unit;
    a->begin = (size_t)low;
    a->end = (size_t)high;
    const size_t page = (size_t)sysconf(_SC_PAGESIZE), inside = mapped_bytes(a) - 2 * page;
    a->pages = mmap(NULL, mapped_bytes(a), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (!CHECK(a->pages != MAP_FAILED &&
                   mprotect((char *)a->pages + page, inside, PROT_READ | PROT_WRITE) == 0,
               "cannot map %zu bytes", inside))
        exit(EXIT_FAILURE);
    a->mirror =
        (unsigned char *)a->pages + page + (random_below(4) ? inside - (a->end - a->begin) : 0);
}

void free_array(array *a) {
    if (a->pages)
        munmap(a->pages, mapped_bytes(a));
    else
        CHECK_OK(softdot_free(target, a->mirror));
    free(a->storage);
}

softdot_tensor upload(array *a) {
    if (!a->mirror && protect_pages && !golden && a->count)
        map_mirror(a);
    if (!a->mirror && !CHECK_OK(softdot_alloc(target, a->bytes, (void **)&a->mirror)))
        exit(EXIT_FAILURE);
    CHECK_OK(softdot_copy(target, a->mirror, a->storage + a->begin, a->end - a->begin, NULL));
    softdot_tensor view = a->view;
    view.data = a->mirror + ((unsigned char *)a->view.data - (a->storage + a->begin));
    return view;
}

/* Some processors divide 64 bits several times more slowly than 32. */
static int64_t quotient(int64_t a, int64_t b) {
    return (a | b) >> 32 ? a / b : (uint32_t)a / (uint32_t)b;
}

/* The offset in bytes of the first unit of a row. */
static int64_t row_offset(const softdot_tensor *t, int64_t row) {
    int64_t offset = 0;
    for (int d = t->rank - 2; d > 0; d--) {
        const int64_t outer = quotient(row, t->shape[d]);
        offset += (row - outer * t->shape[d]) * t->strides[d];
        row = outer;
    }
    return (offset + row * t->strides[0]) * sd_unit_bytes(t->dtype);
}

void download(array *a) {
    const softdot_tensor *t = &a->view;
    CHECK_OK(softdot_copy(target, a->storage + a->begin, a->mirror, a->end - a->begin, NULL));
    unsigned char *outside = memcpy(allocate(a->bytes), a->storage, a->bytes);
    unsigned char *first = outside + ((unsigned char *)t->data - a->storage);
    const int64_t unit = sd_unit_bytes(t->dtype), units = units_along(t, t->rank - 1);
    const int64_t stride = t->strides[t->rank - 1], run = stride == 1 ? units : 1;
    for (int64_t row = 0; a->count && row < a->count / t->shape[t->rank - 1]; row++)
        for (int64_t u = 0, offset = row_offset(t, row); u < units; u += run)
            memset(first + offset + u * stride * unit, (int)a->fill, (size_t)(run * unit));
    CHECK(outside[0] == a->fill && memcmp(outside, outside + 1, a->bytes - 1) == 0,
          "a byte outside the view was written");
    free(outside);
}

void check_unchanged(const array *a) {
    void *now = allocate(a->bytes);
    CHECK_OK(softdot_copy(target, now, a->mirror, a->end - a->begin, NULL));
    CHECK(memcmp(now, a->storage + a->begin, a->end - a->begin) == 0,
          "memory that must not change was written");
    free(now);
}

/* The unit that holds bit `bit` of element `index`, and the bit's place in it. */
static unsigned char *locate(const array *a, int64_t index, int bit, int *place) {
    const softdot_tensor *t = &a->view;
    const int64_t length = t->shape[t->rank - 1], bits = sd_dtype_bits(t->dtype);
    if (a->dense && bits >= 8) {
        *place = 0;
        return (unsigned char *)t->data + index * (bits / 8);
    }
    const int64_t row = quotient(index, length), k = index - row * length;
    const int64_t position =
        bit + (t->dtype == SOFTDOT_E2M1_GGUF ? (k / 32 * 17 + 1 + k % 16) * 8 + k % 32 / 16 * 4
                                             : k * bits);
    *place = (int)(position % 8);
    /* A stride counts units, and the bytes before an element are a whole number of them. */
    return (unsigned char *)t->data + row_offset(t, row) + position / 8 * t->strides[t->rank - 1];
}

unsigned char *gguf_scale(const array *a, int64_t block) {
    int place;
    return locate(a, 32 * block, 0, &place) - a->view.strides[a->view.rank - 1];
}

uint64_t get_code(const array *a, int64_t index) {
    const int bits = sd_dtype_bits(a->view.dtype);
    uint64_t code = 0;
    int place;
    /* Copies of a constant size need no call. */
    switch (bits) {
    case 8: return *locate(a, index, 0, &place);
    case 16: memcpy(&code, locate(a, index, 0, &place), 2); return code;
    case 32: memcpy(&code, locate(a, index, 0, &place), 4); return code;
    case 64: memcpy(&code, locate(a, index, 0, &place), 8); return code;
    }
    for (int bit = 0; bit < bits; bit += 8 - place) {
        const unsigned char byte = *locate(a, index, bit, &place);
        code |= (uint64_t)(byte >> place) << bit & ((1U << bits) - 1);
    }
    return code;
}

void set_code(array *a, int64_t index, uint64_t code) {
    const int bits = sd_dtype_bits(a->view.dtype);
    int place;
    if (bits >= 8)
        memcpy(locate(a, index, 0, &place), &code, (size_t)bits / 8);
    for (int bit = 0; bits < 8 && bit < bits; bit += 8 - place) {
        unsigned char *byte = locate(a, index, bit, &place);
        const unsigned mask = ((1U << bits) - 1) >> bit << place;
        *byte = (unsigned char)((*byte & ~mask) | (code >> bit << place & mask));
    }
}

double get_value(const array *a, int64_t index) {
    return oracle_decode(a->view.dtype, get_code(a, index));
}

void set_value(array *a, int64_t index, double value) {
    uint64_t code = 0;
    if (a->view.dtype == SOFTDOT_F64)
        memcpy(&code, &value, sizeof value);
    else if (a->view.dtype == SOFTDOT_F32)
        code = sd_bits((float)value);
    else
        code = a->view.dtype == SOFTDOT_F16 ? sd_to_f16((float)value) : sd_to_bf16((float)value);
    set_code(a, index, code);
}

const char *dtype_name(softdot_dtype dtype) {
    return sd_dtype_name(dtype) ? sd_dtype_name(dtype) : "";
}

const char *shape_text(shape s) {
    static _Thread_local char text[SOFTDOT_MAX_RANK * 22];
    size_t used = 0;
    for (int d = 0; d < s.rank; d++)
        used += (size_t)snprintf(text + used, sizeof text - used, "%s%" PRId64, d ? "x" : "",
                                 s.extent[d]);
    return text;
}

softdot_exec dry_run(softdot_plan *plan) {
    *plan = (softdot_plan)SOFTDOT_PLAN_INIT;
    softdot_exec exec = SOFTDOT_EXEC_INIT;
    exec.dry_run = plan;
    return exec;
}
