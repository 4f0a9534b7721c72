/* A program written for the first release. It is built against that release's header, as an old
 * binary was, and against today's, as old source is. Later releases must leave it unchanged. */
#ifndef SOFTDOT_TESTS_RELEASE_CLIENT_H
#define SOFTDOT_TESTS_RELEASE_CLIENT_H

#include <softdot.h>
#include <stdio.h>
#include <stdlib.h>

#define REQUIRE(condition)                                                                         \
    ((condition) ? (void)0                                                                         \
                 : (fprintf(stderr, "%s:%d: %s is false; the last error is \"%s\"\n", __FILE__,    \
                            __LINE__, #condition, softdot_last_error()),                           \
                    exit(1)))
#define CALL(call) REQUIRE((call) == SOFTDOT_OK)

void check_stored_bytes(const softdot_context *ctx);

#endif
