/* The register tile for AMX, whose eight registers each hold 16 rows of 64 bytes.
 *
 *                  6     7      a block of the panel
 *               +-----+-----+
 *   a block  4  |  0  |  1  |
 *   of the      +-----+-----+   the sums
 *   strip    5  |  2  |  3  |
 *               +-----+-----+
 */
#include "cpu/scaled_dot/bf16.h"
#include "cpu/scaled_dot/register_tile_simd.h"

#define SIDE INT64_C(16)

/* Other code on this thread may have left any shapes in the registers. */
static void enter(void) {
    static const struct {
        uint8_t palette, reserved[15];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } shapes = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    _tile_loadconfig(&shapes);
}

/* While the registers are in use, the core cannot sleep deeply and each task switch saves them. */
static void leave(void) {
    _tile_release();
}

/* A register's number must be a literal, so this takes each sum's in turn. */
#define EACH_SUM(step)                                                                             \
    do {                                                                                           \
        step(0, 0, 0);                                                                             \
        if (wide)                                                                                  \
            step(1, 0, 1);                                                                         \
        if (tall)                                                                                  \
            step(2, 1, 0);                                                                         \
        if (tall && wide)                                                                          \
            step(3, 1, 1);                                                                         \
    } while (0)
#define SUMS_AT(i, j) (t.sums + ((i)*t.pitch + (j)) * SIDE)
#define CLEAR(sum, i, j) _tile_zero(sum)
#define LOAD(sum, i, j) _tile_loadd(sum, SUMS_AT(i, j), t.pitch * sizeof(float))
#define STORE(sum, i, j) _tile_stored(sum, SUMS_AT(i, j), t.pitch * sizeof(float))

SD_INLINE void tile_of(int64_t rows, int64_t width, const sd_register_tile *given) {
    const sd_register_tile t = *given;
    const bool tall = rows > SIDE, wide = width > 1;
    const int64_t strip_bytes = BF16_PITCH * sizeof(bf16_pair),
                  panel_bytes = BF16_COLUMNS * sizeof(bf16_pair);
    const bf16_pair *strip = t.strip, *panel = t.panel;
    /* GCC's intrinsics do not say that they use memory. */
    __asm__ volatile("" ::: "memory");
    if (t.add)
        EACH_SUM(LOAD);
    else
        EACH_SUM(CLEAR);
    /* Streaming loads keep the panel, which is used once, from pushing the strip out of L1. */
    for (int64_t k = 0; k < t.depth; k += 2 * SIDE, strip += SIDE, panel += SIDE * BF16_COLUMNS) {
        /* The next tile's sums come a few rows at a time. */
        EACH (line, 4)
            sd_prefetch(t.sums + (k / SIDE + line / 2) * t.pitch + (2 + line % 2) * SIDE);
        _tile_loadd(4, strip, strip_bytes);
        _tile_stream_loadd(6, panel, panel_bytes);
        _tile_dpbf16ps(0, 4, 6);
        if (wide) {
            _tile_stream_loadd(7, panel + SIDE, panel_bytes);
            _tile_dpbf16ps(1, 4, 7);
        }
        if (tall) {
            _tile_loadd(5, strip + SIDE * BF16_PITCH, strip_bytes);
            _tile_dpbf16ps(2, 5, 6);
        }
        if (tall && wide)
            _tile_dpbf16ps(3, 5, 7);
    }
    EACH_SUM(STORE);
    __asm__ volatile("" ::: "memory");
}

static void multiply(const sd_register_tile *t) {
    if (t->rows <= SIDE)
        WITH_WIDTH(SIDE, tile_of, t);
    else
        WITH_WIDTH(2 * SIDE, tile_of, t);
}

void sd_install_amx(sd_cpu_kernels *kernels) {
    kernels->bf16 = sd_bf16_packing();
    kernels->bf16.outruns_l3 = true;
    kernels->bf16.fewest_rows = 5;
    kernels->bf16.rows = kernels->bf16.row_step = 2 * SIDE;
    kernels->bf16.multiply = multiply;
    kernels->bf16.enter = enter;
    kernels->bf16.leave = leave;
    /* Integers are exact in bf16 too, and this is several times as fast as VNNI. */
    kernels->integers = (sd_microkernel){.name = NULL};
}
