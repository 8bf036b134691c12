/* A whole engine, with the input coming from a peer over tcp. */
#include "fake_peer.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    return fuzz_engine(false, data, size);
}
