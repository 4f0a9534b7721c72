/* The portable level's fused multiply-add, on which the reproducible mode's bits depend. */
#define SD_ALWAYS_FUSE
#include "cpu/simd/vector.h"
#include "tests/harness/test.h"

/* In each lane in turn, since one doubtful lane decides for all. */
static bool check_fused(float a, float b, float c, float expected) {
    bool right = true;
    for (int lane = 0; lane < VL && right; lane++) {
        vf x = vf_set(1), y = vf_set(2), z = vf_set(3), want = vf_set(5);
        x[lane] = a, y[lane] = b, z[lane] = c, want[lane] = expected;
        const vf got = vf_fma(x, y, z);
        for (int i = 0; i < VL && right; i++)
            right = CHECK(isnan(want[i]) ? isnan(got[i]) : sd_bits(got[i]) == sd_bits(want[i]),
                          "%a * %a + %a is %a, not %a", x[i], y[i], z[i], got[i], want[i]);
    }
    return right;
}

/* Each product is just under half of the last place of an odd number. In a double the sum is a tie,
 * which would then go to the even neighbour. */
static void sums_that_must_not_round_twice(void) {
    const float above = 1 + 0x1p-23F, below = 1 - 0x1p-23F;
    const struct {
        float odd, a_scale, b_scale;
    } cases[] = {{0x1.000002p0F, 0x1p-12F, 0x1p-12F},
                 {0x1.fffffep127F, 0x1p52F, 0x1p51F},
                 {0x1.000004p-127F, 0x1p-75F, 0x1p-75F},
                 {0x1.fffffcp-127F, 0x1p-75F, 0x1p-75F}};
    for (int i = 0; i < COUNT(cases); i++) {
        const float a = above * cases[i].a_scale, b = below * cases[i].b_scale, c = cases[i].odd;
        CHECK((float)((double)a * b + c) != c, "case %d is no trap", i);
        check_fused(a, b, c, c);
        check_fused(-a, b, -c, -c);
    }
}

/* Every second addend nearly cancels the product. */
static void random_operands(void) {
    for (int i = 0; i < 200000; i++) {
        const float a = sd_float((uint32_t)random_bits()), b = sd_float((uint32_t)random_bits());
        const float c = sd_float(i % 2 ? (uint32_t)random_bits()
                                       : sd_bits(-a * b) ^ (uint32_t)random_below(1 << 24));
        if (!check_fused(a, b, c, fmaf(a, b, c)))
            return;
    }
}

const test_case fma_cases[] = {CASE(sums_that_must_not_round_twice), CASE(random_operands),
                               END_OF_CASES};
