/* Quantised bytes that users keep. They must still be written, and still mean the same. */
#include <math.h>
#include <string.h>

#include "tests/release/client.h"

#define K 64
#define TENSOR_SCALE 0x1.83cf3cp-9F /* of NVFP4 */

/* These follow from ml_dtypes' casts, and for NVFP4 from torchao. */
static const struct stored {
    softdot_dtype dtype;
    softdot_rounding rounding;
    double weighted_sum; /* of the values, each times its position from 1; exact */
    const char *scales, *elements;
} stored[] = {
    {SOFTDOT_E4M3, SOFTDOT_ROUNDING_FLOOR, 0x1.67b1p9, "7779",
     "f8f6f3ea6475ec71eb7669e5f1f4f4f3f6d878fd4e7e65fa7c7251e9ead4707b"
     "f4d475e47768eaf4787676f7f3e56cf64cfe6ef7fe7a747172787dfbde7bf47b"},
    {SOFTDOT_E5M2, SOFTDOT_ROUNDING_FLOOR, 0x1.84258p9, "7072",
     "f8f7f5f16e77f275f17770eff4f6f6f5f7e878fa637b6ef97a7564f0f1e67479"
     "f6e676ee7870f1f6787777f8f5ef72f762fb73f7fb79767475787bf9eb7af679"},
    {SOFTDOT_E3M2, SOFTDOT_ROUNDING_FLOOR, 0x1.84258p9, "7b7d",
     "fc9ed7d26667f546cdb8aee73bcbf9c727f55e86d0b58a75baaac91c55ebdcb6"
     "f1f96cedc67fed7fa76119f7f5afa777"},
    {SOFTDOT_E3M2_UNPACKED, SOFTDOT_ROUNDING_FLOOR, 0x1.84258p9, "7b7d",
     "3c3b3935121b3619351b1433383a3a393b2c1c3e071f123d1e190834352a181d"
     "3a2a1a321c14353a1c1b1b3c3933163b063f173b3f1d1a18191c1f3d2f1e3a1d"},
    {SOFTDOT_E2M3, SOFTDOT_ROUNDING_FLOOR, 0x1.4b28p9, "7d7f",
     "b83dab46c546ab959c314dcfb688f5c167e89c14a4aa086db4589917a2d29865"
     "ddf3c9d8c1efdcbf464512d6ede4466f"},
    {SOFTDOT_E2M3_UNPACKED, SOFTDOT_ROUNDING_FLOOR, 0x1.4b28p9, "7d7f",
     "3836332a06152c112b160927313434333622183d011f063a1c1201292a22101b"
     "3422152617082a341816163733270c36013f0e373f1a141112181d3b241b341b"},
    {SOFTDOT_E2M1, SOFTDOT_ROUNDING_FLOOR, 0x1.3e9p9, "7d7f",
     "eebd514b6ba2dcdd8df670f257a08a748da526db56e5add3f0e36f4564f7797d"},
    {SOFTDOT_E2M1_UNPACKED, SOFTDOT_ROUNDING_FLOOR, 0x1.3e9p9, "7d7f",
     "0e0e0d0b01050b040b06020a0c0d0d0d0d08060f0007020f0705000a0a080407"
     "0d08050a06020b0d0605050e0d0a030d000f030e0f0605040406070f09070d07"},
    {SOFTDOT_E2M1, SOFTDOT_ROUNDING_RCEIL, 0x1.102p9, "7e80",
     "cc9b31294991babb8bd460d1359089528b9314b934c39bb2e0c24e2342d5585b"},
    {SOFTDOT_INT8, SOFTDOT_ROUNDING_FLOOR, 0x1.4aa2p9, "7f81",
     "c2c6d4eb0c35e825ea3911f3ded2cfd5cafc4098027e0daf622902eeecfd2056"
     "d0fd34f43d10ecd13f3738c2d6f319c802861cc5814e2f2228406ba9f95bd058"},
    {SOFTDOT_E2M1_GGUF, SOFTDOT_ROUNDING_FLOOR, 0x1.3e9p9, "",
     "7dde8e6dfb01752bf47b5602aaac8d4d7d7f0df835eaf6625b4d466575fe9d7ad37d"},
    {SOFTDOT_NVFP4, SOFTDOT_ROUNDING_FLOOR, 0x1.5c2803f72p9, "666e767e",
     "ffce725c7ca3edee8de570e146a08a639ea637ec77f7bef4f0d36f3454e7696c"},
};

static size_t from_hex(const char *text, uint8_t *bytes) {
    const size_t count = strlen(text) / 2;
    for (size_t i = 0; i < count; i++)
        bytes[i] = (uint8_t)strtol((const char[]){text[2 * i], text[2 * i + 1], 0}, NULL, 16);
    return count;
}

static softdot_operand operand_of(softdot_dtype dtype, const uint8_t *elements,
                                  const uint8_t *scales, const float *tensor_scale) {
    softdot_operand q =
        softdot_operand_matrix(elements, dtype == SOFTDOT_E2M1_GGUF ? NULL : scales, dtype, 1, K);
    if (dtype == SOFTDOT_NVFP4)
        q.tensor_scale = softdot_matrix(tensor_scale, SOFTDOT_F32, 1, 1);
    return q;
}

static void check_format(const softdot_context *ctx, const struct stored *s) {
    uint8_t elements[2][K] = {{0}}, scales[2][4] = {{0}};
    float values[K] = {0}, tensor_scale[2] = {TENSOR_SCALE, 0};
    const softdot_tensor x = softdot_matrix(values, SOFTDOT_F32, 1, K);
    const softdot_operand kept = operand_of(s->dtype, elements[0], scales[0], &tensor_scale[0]);
    const softdot_operand fresh = operand_of(s->dtype, elements[1], scales[1], &tensor_scale[1]);
    REQUIRE(from_hex(s->elements, elements[0]) == softdot_row_bytes(s->dtype, K));
    from_hex(s->scales, scales[0]);

    const softdot_dequantize_options reading = SOFTDOT_DEQUANTIZE_OPTIONS_INIT;
    CALL(softdot_dequantize(ctx, &kept, &x, &reading, NULL));
    double sum = 0;
    for (int i = 0; i < K; i++)
        sum += (double)values[i] * (i + 1);
    REQUIRE(sum == s->weighted_sum);

    for (int i = 0; i < K; i++)
        values[i] = ldexpf((float)((i * i * 37 + 11) % 1021 - 510), i / 16 - 9);
    softdot_quantize_options writing = SOFTDOT_QUANTIZE_OPTIONS_INIT;
    writing.rounding = (int32_t)s->rounding;
    CALL(softdot_quantize(ctx, &x, &fresh, &writing, NULL));
    REQUIRE(memcmp(elements[0], elements[1], K) == 0);
    REQUIRE(memcmp(scales[0], scales[1], sizeof scales[0]) == 0);
    REQUIRE(s->dtype != SOFTDOT_NVFP4 || tensor_scale[1] == TENSOR_SCALE);
}

/* Byte i holds the scale 2^(i % 7), and every element is 1. */
static void check_swizzling(const softdot_context *ctx) {
    enum { ROWS = 130, COLUMNS = 5, DEPTH = COLUMNS * SOFTDOT_MX_BLOCK };
    static uint8_t elements[ROWS][DEPTH], scales[SOFTDOT_SWIZZLED_BYTES(ROWS, COLUMNS)];
    static float values[ROWS][COLUMNS][SOFTDOT_MX_BLOCK];
    memset(elements, 64, sizeof elements);
    for (size_t i = 0; i < sizeof scales; i++)
        scales[i] = (uint8_t)(127 + i % 7);
    const softdot_operand q = softdot_operand_swizzled(elements, scales, SOFTDOT_INT8, ROWS, DEPTH);
    const softdot_tensor x = softdot_matrix(values, SOFTDOT_F32, ROWS, DEPTH);
    CALL(softdot_dequantize(ctx, &q, &x, NULL, NULL));
    const int places[][3] = {{0, 3, 3},   {1, 0, 16},    {32, 0, 4},
                             {0, 4, 512}, {127, 3, 511}, {129, 4, 1552}};
    for (size_t i = 0; i < sizeof places / sizeof places[0]; i++)
        REQUIRE(values[places[i][0]][places[i][1]][0] == (float)(1 << places[i][2] % 7));
}

void check_stored_bytes(const softdot_context *ctx) {
    for (size_t i = 0; i < sizeof stored / sizeof stored[0]; i++) {
        printf("stored bytes of dtype %d\n", (int)stored[i].dtype);
        check_format(ctx, &stored[i]);
    }
    check_swizzling(ctx);
}
