/* Takes TRUE if the library should have its CUDA backend, and FALSE if not. */
#include <softdot.h>
#include <stdio.h>
#include <string.h>

int main(int argc, char **argv) {
    static float values[256][1024];
    const softdot_tensor x = softdot_matrix(values, SOFTDOT_F32, 256, 1024);
    softdot_context *ctx, *absent;
    const int failed =
        argc != 2 || softdot_create("auto", NULL, &ctx) != SOFTDOT_OK ||
        softdot_softmax(ctx, &x, &x, NULL, NULL) != SOFTDOT_OK ||
        values[255][1023] != 1.0F / 1024 ||
        softdot_create("cuda:999", NULL, &absent) != SOFTDOT_ERROR_UNAVAILABLE ||
        !strstr(softdot_last_error(), "no cuda backend") != (strcmp(argv[1], "TRUE") == 0);
    printf("%s\n", softdot_last_error());
    return failed;
}
