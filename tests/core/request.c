#include "request.h"

enum {
    UINT8 = 5,
    GAP = 24,
    SHIFTS = 65521,
    BLANK = 0xee,
};

static char noise[ROW * MOST_ROWS + SHIFTS];

__attribute__((constructor, no_sanitize("thread"))) static void make_noise(void)
{
    uint64_t state = 1;
    for (size_t index = 0; index < sizeof noise; index++) {
        state = state * 6364136223846793005u + 1442695040888963407u;
        noise[index] = (char)(state >> 56);
    }
}

const char *row_of(uint64_t serial, int64_t row)
{
    return noise + serial * 7919 % SHIFTS + row * ROW;
}

int64_t any_rows(void)
{
    if (chance(40))
        return 1 + below(70);
    return chance(85) ? 60 + below(600) : 2000 + below(MOST_ROWS - 2000);
}

static request allocate(int64_t rows)
{
    request made = {.rows = rows, .pitch = chance(25) ? ROW + GAP : ROW, .shared = chance(25)};
    size_t size = (size_t)rows * made.pitch;
    if (made.shared) {
        EXPECT(made.region = rt_region_share(size));
        made.data = rt_region_data(made.region);
    } else {
        made.data = malloc(size);
        made.region = chance(25) ? rt_region_adopt(made.data, size, true) : NULL;
    }
    memset(made.data, BLANK, size);
    return made;
}

static void post(request *made, bool sending, int rank, int peer, const rt_key *key)
{
    int64_t shape[] = {made->rows, ROW};
    int64_t strides[] = {(int64_t)made->pitch, 1};
    rt_part part = {
        .data = made->data, .dtype = UINT8, .dimensions = 2, .shape = shape, .strides = strides};
    rt_tensor tensor = {.form = RT_ARRAY, .count = 1, .parts = &part};
    rt_status status;
    rt_error error;
    if (sending)
        made->transfer = rt_send(engines[rank], peer, key, &tensor, &status, &error);
    else
        made->transfer = rt_receive(engines[rank], peer, key, made->data ? &tensor : NULL,
                                    RT_ALL_DTYPES, &status, &error);
    CHECK(made->transfer, "%s", error.text);
}

request post_send(int rank, int peer, rt_key key, int64_t rows, uint64_t serial)
{
    request made = allocate(rows);
    for (int64_t row = 0; row < rows; row++)
        memcpy(made.data + (size_t)row * made.pitch, row_of(serial, row), ROW);
    memcpy(made.data, &serial, sizeof serial);
    post(&made, true, rank, peer, &key);
    return made;
}

bool send_at_once(int rank, int peer, rt_key key, int64_t rows, uint64_t serial)
{
    char *data = memcpy(malloc((size_t)rows * ROW), row_of(serial, 0), (size_t)rows * ROW);
    memcpy(data, &serial, sizeof serial);
    int64_t shape[] = {rows, ROW};
    rt_part part = {.data = data, .dtype = UINT8, .dimensions = 2, .shape = shape};
    bool sent = rt_send_at_once(engines[rank], peer, &key,
                                &(rt_tensor){.form = RT_ARRAY, .count = 1, .parts = &part});
    free(data);
    return sent;
}

request post_receive(int rank, int peer, rt_key key, int64_t rows)
{
    request made = chance(60) ? allocate(rows) : (request){.rows = rows, .pitch = ROW};
    post(&made, false, rank, peer, &key);
    return made;
}

static uint64_t check_rows(const char *data, int64_t rows, size_t pitch)
{
    uint64_t serial;
    memcpy(&serial, data, sizeof serial);
    for (int64_t row = 0; row < rows; row++, data += pitch) {
        size_t skip = row == 0 ? sizeof serial : 0;
        CHECK(memcmp(data + skip, row_of(serial, row) + skip, ROW - skip) == 0,
              "row %ld of %ld is wrong in tensor %#lx", row, rows, serial);
        CHECK(pitch == ROW ||
                  (data[ROW] == (char)BLANK && !memcmp(data + ROW, data + ROW + 1, GAP - 1)),
              "the gap after row %ld was written", row);
    }
    return serial;
}

uint64_t read_request(request *received)
{
    CHECK(rt_transfer_status(received->transfer) == RT_OK, "a receive ended with status %d",
          rt_transfer_status(received->transfer));
    if (received->data)
        return check_rows(received->data, received->rows, received->pitch);
    rt_reader reader;
    EXPECT(rt_reader_open(&reader, rt_transfer_found(received->transfer)));
    EXPECT(rt_reader_next(&reader) && reader.size == (uint64_t)received->rows * ROW);
    rt_region *result = rt_transfer_take(received->transfer);
    uint64_t serial = check_rows(rt_region_data(result), received->rows, ROW);
    /* It is the caller's now, and then the pool's again. */
    memset(rt_region_data(result), BLANK, reader.size);
    rt_region_release(result);
    return serial;
}

void reclaim_memory(request *lent)
{
    if (!lent->data)
        return;
    explicit_bzero(lent->data, (size_t)lent->rows * lent->pitch);
    if (lent->region)
        (lent->shared ? rt_region_release : rt_region_forget)(lent->region);
    if (!lent->shared)
        free(lent->data);
    lent->data = NULL;
}

void free_request(request *ended)
{
    reclaim_memory(ended);
    rt_transfer_release(ended->transfer);
    ended->transfer = NULL;
}
