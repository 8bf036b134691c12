/* What a faulty peer may say. Each must be named as a protocol error, and harm nothing. */
#include "scenario.h"

enum {
    /* Where fields lie in a head, and in a description. */
    TYPE_AT = 0,
    FLAGS_AT = 1,
    PATH_AT = 2,
    KEY_LENGTH_AT = 4,
    DESCRIPTION_LENGTH_AT = 8,
    SIZE_AT = 32,
    FORM_AT = 0,
    COUNT_AT = 4,
    DTYPE_AT = 8,
    DIMENSIONS_AT = 9,
    NAME_LENGTH_AT = 10,
    SHAPE_AT = 12,
    FIRST_NAME_AT = 28,

    LARGE_SIZE = 96,
    LARGE_MAPPING_SIZE = 128,
};

/* A copy of exactly that length, so that reading beyond it is caught. */
static const char *feed_bytes(int rank, const char *bytes, size_t length)
{
    char *copy = memcpy(malloc(length), bytes, length);
    world.forged = true;
    const char *protocol_error = message_feed(!rank, rank, (rt_bytes){copy, length});
    free(copy);
    return protocol_error;
}

static const char *feed(int rank, rt_message message)
{
    char bytes[2 * RT_MAX_REASON] = {0};
    size_t length = message_pack(&message, bytes);
    return feed_bytes(rank, bytes, length + (rt_message_is_eager(&message) ? message.size : 0));
}

static void expect_protocol_error(const char *protocol_error, const char *words)
{
    CHECK(protocol_error && strstr(protocol_error, words), "expected '%s', not '%s'", words,
          protocol_error ? protocol_error : "no offence");
}

static rt_message announcement(void)
{
    return (rt_message){
        .type = RT_BUFFER_REQUEST,
        .key = *key_at(STEP_KEY),
        .number = 1,
        .size = LARGE_SIZE,
        .description = kind_description(LARGE),
    };
}

static rt_message offer(void)
{
    rt_message message = announcement();
    message.type = RT_TENSOR_REQUEST;
    message.number = 0;
    message.rbuf = (rt_rbuf){.path = RT_PATH_STREAM, .buffer = 1};
    return message;
}

/* ---- Bytes ---- */

static const char *feed_altered(rt_message message, size_t offset, size_t width, uint64_t value)
{
    char bytes[LONGEST_FRAME];
    size_t length = message_pack(&message, bytes);
    rt_store(bytes + offset, width, value);
    return feed_bytes(RECEIVER, bytes, length);
}

static void message_of_the_wrong_length(void)
{
    char bytes[LONGEST_FRAME] = {0};
    rt_message message = announcement();
    size_t whole = message_pack(&message, bytes);
    for (size_t length = 0; length < whole; length++)
        expect_protocol_error(feed_bytes(RECEIVER, bytes, length),
                              length < RT_HEAD_SIZE ? "shorter" : "add up");
    expect_protocol_error(feed_bytes(RECEIVER, bytes, whole + 1), "add up");
    EXPECT(!feed_bytes(RECEIVER, bytes, whole));
}

static void head_with_unknown_values(void)
{
    expect_protocol_error(feed_altered(announcement(), TYPE_AT, 1, 0), "unknown type");
    expect_protocol_error(feed_altered(announcement(), TYPE_AT, 1, RT_MESSAGE_TYPES),
                          "unknown type");
    expect_protocol_error(feed_altered(announcement(), FLAGS_AT, 1, 128), "unknown flags");
    expect_protocol_error(feed_altered(announcement(), PATH_AT, 1, RT_PATH_IPC + 1),
                          "unknown path");
}

static void head_with_lengths_beyond_the_limits(void)
{
    rt_message message = announcement();
    expect_protocol_error(feed_altered(message, KEY_LENGTH_AT, 4, RT_MAX_KEY + 1), "limits");
    expect_protocol_error(feed_altered(message, DESCRIPTION_LENGTH_AT, 4, UINT32_MAX), "limits");
    message.type = RT_TENSOR_WRITE;
    expect_protocol_error(feed_altered(message, SIZE_AT, 8, UINT64_MAX), "beyond the limit");
}

static void fields_that_do_not_suit_the_type(void)
{
    rt_message message = announcement();
    message.offered = true;
    expect_protocol_error(feed(RECEIVER, message), "OFFERED");
    message = announcement();
    message.key.text.length = 0;
    expect_protocol_error(feed(RECEIVER, message), "empty key");
    message = offer();
    message.rbuf.path = RT_PATH_EAGER;
    expect_protocol_error(feed(SENDER, message), "without a path");
    message = offer();
    message.lost = true;
    expect_protocol_error(feed(SENDER, message), "LOST");
}

static void abort_without_a_step_or_with_a_long_reason(void)
{
    static const char reason[RT_MAX_REASON + 1];
    rt_message message = {.type = RT_ABORT};
    expect_protocol_error(feed(RECEIVER, message), "ABORT");
    message.key.has_step = true;
    message.description = (rt_bytes){reason, sizeof reason};
    expect_protocol_error(feed(RECEIVER, message), "ABORT");
}

/* ---- Descriptions ---- */

static rt_message mapping_announcement(void)
{
    rt_message message = announcement();
    message.description = kind_description(LARGE_MAPPING);
    message.size = LARGE_MAPPING_SIZE;
    return message;
}

static void expect_malformed(rt_message message, size_t offset, size_t width, uint64_t value)
{
    EXPECT(rt_description_check(message.description, message.size));
    offset += RT_HEAD_SIZE + rt_key_length(&message.key);
    expect_protocol_error(feed_altered(message, offset, width, value), "malformed");
}

static void description_that_is_cut_short(void)
{
    rt_message message = mapping_announcement();
    while (message.description.length-- > 0)
        expect_protocol_error(feed(RECEIVER, message), "malformed");
}

static void description_that_disagrees_with_the_size(void)
{
    expect_protocol_error(feed_altered(announcement(), SIZE_AT, 8, LARGE_SIZE - 1), "disagrees");
    expect_protocol_error(feed_altered(offer(), SIZE_AT, 8, LARGE_SIZE + 1), "disagrees");
}

static void description_of_an_impossible_array(void)
{
    rt_message message = announcement();
    expect_malformed(message, FORM_AT, 4, RT_TREE + 1);
    expect_malformed(message, FORM_AT, 4, RT_TREE);
    expect_malformed(message, FORM_AT, 4, RT_DEAD);
    expect_malformed(message, COUNT_AT, 4, 2);
    expect_malformed(message, DTYPE_AT, 1, RT_DTYPE_COUNT);
    expect_malformed(message, DIMENSIONS_AT, 1, RT_MAX_DIMENSIONS + 1);
    expect_malformed(message, NAME_LENGTH_AT, 2, UINT16_MAX);
    expect_malformed(message, SHAPE_AT, 8, (uint64_t)-4);
    /* Its size wraps round to the true one. */
    expect_malformed(message, SHAPE_AT, 8, ((uint64_t)1 << 62) + 4);
}

static void description_of_an_impossible_mapping(void)
{
    rt_message message = mapping_announcement();
    expect_malformed(message, COUNT_AT, 4, RT_MAX_PARTS);
    expect_malformed(message, COUNT_AT, 4, UINT32_MAX);
    expect_malformed(message, FIRST_NAME_AT, 1, 'b');
    expect_malformed(message, FIRST_NAME_AT, 1, 'z');
    expect_malformed(message, message.description.length - 4, 4, 3);
}

static void description_with_two_parts_in_one_position(void)
{
    rt_message message = mapping_announcement();
    expect_malformed(message, message.description.length - 4, 4, 0);
}

static void long_description_with_two_parts_in_one_position(void)
{
    enum {
        COUNT = 70000
    };
    static rt_part parts[COUNT];
    static uint32_t names[COUNT];
    for (uint32_t index = 0; index < COUNT; index++) {
        names[index] = __builtin_bswap32(index);
        parts[index].name = (rt_bytes){(const char *)&names[index], sizeof *names};
    }
    rt_tensor mapping = {.form = RT_MAPPING, .count = COUNT, .parts = parts};
    rt_error error;
    size_t length;
    EXPECT(rt_description_measure(&mapping, &length, &error) == RT_OK);
    char *bytes = malloc(length);
    EXPECT(rt_description_write(&mapping, bytes, &error) == RT_OK);
    uint64_t size = 64 * (COUNT - 1) + 1;
    EXPECT(rt_description_check((rt_bytes){bytes, length}, size));
    rt_store(bytes + length - 4, 4, COUNT - 2);
    EXPECT(!rt_description_check((rt_bytes){bytes, length}, size));
    free(bytes);
}

/* Of a tree with one part, of one byte. */
static bool is_taken(const char *structure, size_t length)
{
    rt_tensor tree = {RT_TREE, 1, &(rt_part){.name = {"[0]", 3}}, {structure, length}};
    rt_error error;
    size_t size;
    EXPECT(rt_description_measure(&tree, &size, &error) == RT_OK);
    char *bytes = malloc(size);
    EXPECT(rt_description_write(&tree, bytes, &error) == RT_OK);
    bool taken = rt_description_check((rt_bytes){bytes, size}, 1);
    rt_store(bytes + size - 4, 4, size - 11);
    EXPECT(!rt_description_check((rt_bytes){bytes, size}, 1));
    free(bytes);
    return taken;
}

#define IS_TAKEN(literal) is_taken(literal, sizeof literal - 1)

static void description_of_an_impossible_tree(void)
{
    EXPECT(IS_TAKEN("\1\1\0\0\0\3\0\0\0\0"));
    EXPECT(!IS_TAKEN(""));
    EXPECT(!IS_TAKEN("\1\1\0\0\0\3\1\0\0\0"));           /* a part that is not there */
    EXPECT(!IS_TAKEN("\1\377\377\377\377\3\0\0\0\0"));   /* too few values */
    EXPECT(!IS_TAKEN("\4\0\0\0\0\3\0\0\0\0"));           /* too many */
    EXPECT(!IS_TAKEN("\0\1\0\0\0\1\0\0\0\0\4\0\0\0\0")); /* a list for a key */
    EXPECT(!IS_TAKEN("\10\2\0\0\0x"));                   /* text that is cut short */
    EXPECT(!IS_TAKEN("\7\1\0\0\0x"));                    /* a float of one byte */
    EXPECT(!IS_TAKEN("\12\2\0\0\0\13x"));                /* and such a float64 */
    EXPECT(!IS_TAKEN("\13\0\0\0\0"));                    /* an unknown kind */
    char deep[5 * (RT_MAX_DEPTH + 2)] = {0};
    for (size_t depth = 1; depth <= RT_MAX_DEPTH + 1; depth++) {
        memcpy(deep + 5 * (depth - 1), "\1\1\0\0\0\3", 6);
        EXPECT(is_taken(deep, 5 * (depth + 1)) == (depth <= RT_MAX_DEPTH));
    }
}

static void announcement_of_more_than_memory_holds(void)
{
    char description[LONGEST_FRAME];
    rt_message message = announcement();
    message.description = rt_bytes_put(&(char *){description}, message.description);
    rt_store(description + SHAPE_AT, 8, (uint64_t)4 << 50);
    message.size <<= 50;
    transfer *receive = receive_one(POOL);
    EXPECT(!feed(RECEIVER, message));
    EXPECT(receive->status == RT_NO_MEMORY);
}

/* ---- From a sender ---- */

static void header_out_of_order(void)
{
    EXPECT(!feed(RECEIVER, announcement()));
    expect_protocol_error(feed(RECEIVER, announcement()), "out of order");
}

static void header_or_offer_after_goodbye(void)
{
    EXPECT(!feed(RECEIVER, (rt_message){.type = RT_GOODBYE}));
    expect_protocol_error(feed(RECEIVER, announcement()), "GOODBYE");
    expect_protocol_error(feed(RECEIVER, offer()), "GOODBYE");
}

static void more_eager_tensors_than_it_has_credits_for(void)
{
    protocol_of(RECEIVER)->credits = 2 * RT_HEADER_OVERHEAD;
    rt_message message = announcement();
    message.type = RT_TENSOR_WRITE;
    EXPECT(!feed(RECEIVER, message));
    message.number++;
    expect_protocol_error(feed(RECEIVER, message), "room");
}

static void more_announcements_or_tombstones_than_it_has_credits_for(void)
{
    protocol_of(RECEIVER)->credits = 2 * RT_HEADER_OVERHEAD;
    rt_message message = announcement();
    EXPECT(!feed(RECEIVER, message));
    message.number++;
    expect_protocol_error(feed(RECEIVER, message), "room");
    message.lost = true;
    expect_protocol_error(feed(RECEIVER, message), "room");
}

static rt_message definition(uint64_t id)
{
    rt_message message = announcement();
    message.type = RT_TENSOR_WRITE;
    message.definition = id;
    message.number = rt_member_at(protocol_of(RECEIVER), SENDER)->headers_seen + 1;
    return message;
}

static void definition_out_of_turn_or_beyond_the_limits(void)
{
    static const char text[RT_LONGEST_DEFINITION];
    rt_message message = definition(1);
    message.key.text = (rt_bytes){text, sizeof text};
    expect_protocol_error(feed(RECEIVER, message), "definition");
    expect_protocol_error(feed(RECEIVER, definition(2)), "definition");
    expect_protocol_error(feed(RECEIVER, definition(((uint64_t)1 << 32) + 1)), "definition");
    for (uint64_t id = 1; id <= RT_DEFINITIONS; id++)
        EXPECT(!feed(RECEIVER, definition(id)));
    expect_protocol_error(feed(RECEIVER, definition(RT_DEFINITIONS + 1)), "definition");
}

static void short_header_that_does_not_suit_a_definition(void)
{
    EXPECT(!feed(RECEIVER, definition(1)));
    rt_message message = {.type = RT_TENSOR_WRITE, .is_short = true, .size = LARGE_SIZE};
    expect_protocol_error(feed(RECEIVER, message), "not defined");
    message.definition = 2;
    expect_protocol_error(feed(RECEIVER, message), "not defined");
    message.definition = 1;
    EXPECT(!feed(RECEIVER, message));
    expect_protocol_error(feed_altered(message, FLAGS_AT, 1, 2), "unknown flags");
    message.size++;
    expect_protocol_error(feed(RECEIVER, message), "wrong size");
}

static void answer_without_an_ask(void)
{
    rt_message message = announcement();
    message.ask = true;
    expect_protocol_error(feed(RECEIVER, message), "not asked");
    message.type = RT_TENSOR_WRITE;
    expect_protocol_error(feed(RECEIVER, message), "ASK");
    message = (rt_message){.type = RT_ACK, .ask = true, .key = message.key};
    expect_protocol_error(feed(RECEIVER, message), "not asked");
}

static void write_into_an_offer_that_does_not_allow_it(void)
{
    receive_one(LARGE);
    take(SENDER, RT_TENSOR_REQUEST);
    send_one(LARGE);
    rt_message write = upcoming(RECEIVER);
    write.rbuf.buffer += (uint64_t)1 << 32;
    expect_protocol_error(feed(RECEIVER, write), "not offered");

    write.rbuf = upcoming(RECEIVER).rbuf;
    write.rbuf.path = link_is(SHM) ? RT_PATH_WRITE : RT_PATH_READ;
    expect_protocol_error(feed(RECEIVER, write), "by a path");

    write.rbuf = upcoming(RECEIVER).rbuf;
    write.description = kind_description(LARGE_INTEGERS);
    expect_protocol_error(feed(RECEIVER, write), "another dtype");

    write.description = kind_description(LARGE_MAPPING);
    write.size = LARGE_MAPPING_SIZE;
    expect_protocol_error(feed(RECEIVER, write), "wrong size");
}

static rt_message write_after_response(tensor_kind kind)
{
    /* Enough for an announcement, and not for an eager tensor. */
    protocol_of(SENDER)->credits = 2 * RT_HEADER_OVERHEAD;
    send_one(kind);
    take(RECEIVER, RT_BUFFER_REQUEST);
    receive_one(POOL);
    take(SENDER, RT_BUFFER_RESPONSE);
    return upcoming(RECEIVER);
}

static void write_that_differs_from_its_announcement_or_is_repeated(void)
{
    rt_message honest = write_after_response(LARGE);
    rt_message write = honest;
    write.size++;
    expect_protocol_error(feed(RECEIVER, write), "wrong size");
    write = honest;
    write.number++;
    expect_protocol_error(feed(RECEIVER, write), "not given");
    EXPECT(!feed(RECEIVER, honest));
    expect_protocol_error(feed(RECEIVER, honest), "not given");
}

static void empty_tensor_that_is_not_streamed(void)
{
    rt_message write = write_after_response(EMPTY);
    write.rbuf.path = link_is(SHM) ? RT_PATH_READ : RT_PATH_WRITE;
    expect_protocol_error(feed(RECEIVER, write), "not streamed");
}

static void withdraw_of_a_tensor_that_is_being_written(void)
{
    EXPECT(!feed(RECEIVER, write_after_response(LARGE)));
    expect_protocol_error(feed(RECEIVER, (rt_message){.type = RT_WITHDRAW, .number = 1}), "begun");
}

/* ---- From a receiver ---- */

static void credit_for_more_than_was_sent(void)
{
    send_one(SMALL);
    expect_protocol_error(feed(SENDER, (rt_message){.type = RT_ACK, .released = 2000}), "credit");
    expect_protocol_error(feed(SENDER, (rt_message){.type = RT_ACK, .released = UINT32_MAX}),
                          "credit");
}

static void receiver_that_releases_credits_and_sends_no_ack_gets_no_more_headers(void)
{
    rt_member *receiver = rt_member_at(protocol_of(SENDER), RECEIVER);
    static const char text[RT_MAX_KEY];
    rt_key key = {.text = {text, sizeof text}};
    for (int sent = 0; sent < RT_CREDITS / RT_MAX_KEY; sent++) {
        EXPECT(rt_journal_reserve(receiver, &key));
        rt_journal_add(receiver, &key);
    }
    transfer *send = send_one(SMALL);
    EXPECT(send->status == RT_PENDING);
    EXPECT(!feed(SENDER, (rt_message){.type = RT_ACK, .number = receiver->headers_sent}));
    EXPECT(send->status == RT_OK);
}

static void ack_that_goes_back_or_beyond_what_was_sent(void)
{
    send_one(SMALL);
    expect_protocol_error(feed(SENDER, (rt_message){.type = RT_ACK, .number = 2}), "beyond");
    EXPECT(!feed(SENDER, (rt_message){.type = RT_ACK, .number = 1}));
    expect_protocol_error(feed(SENDER, (rt_message){.type = RT_ACK, .number = 0}), "goes back");
}

static void offer_that_has_seen_a_header_never_sent(void)
{
    rt_message message = offer();
    message.number = 1;
    expect_protocol_error(feed(SENDER, message), "never sent");
}

static void second_offer_on_one_channel(void)
{
    EXPECT(!feed(SENDER, offer()));
    expect_protocol_error(feed(SENDER, offer()), "second offer");
}

static void response_of_the_wrong_size_or_repeated(void)
{
    send_one(LARGE);
    rt_message response = {.type = RT_BUFFER_RESPONSE, .number = 1, .rbuf.path = RT_PATH_STREAM};
    expect_protocol_error(feed(SENDER, response), "wrong size");
    response.size = LARGE_SIZE;
    EXPECT(!feed(SENDER, response));
    expect_protocol_error(feed(SENDER, response), "repeated");
}

static void idle_for_a_tensor_that_was_not_published(void)
{
    send_one(LARGE);
    expect_protocol_error(feed(SENDER, (rt_message){.type = RT_BUFFER_IDLE, .number = 1}),
                          "published");
}

const scenario protocol_errors[] = {
    SCENARIO(message_of_the_wrong_length, ON_TCP),
    SCENARIO(head_with_unknown_values, ON_TCP),
    SCENARIO(head_with_lengths_beyond_the_limits, ON_TCP),
    SCENARIO(fields_that_do_not_suit_the_type, ON_TCP),
    SCENARIO(abort_without_a_step_or_with_a_long_reason, ON_TCP),
    SCENARIO(description_that_is_cut_short, ON_TCP),
    SCENARIO(description_that_disagrees_with_the_size, ON_TCP),
    SCENARIO(description_of_an_impossible_array, ON_TCP),
    SCENARIO(description_of_an_impossible_mapping, ON_TCP),
    SCENARIO(description_with_two_parts_in_one_position, ON_TCP),
    SCENARIO(description_of_an_impossible_tree, ON_TCP),
    SCENARIO(long_description_with_two_parts_in_one_position, ON_TCP),
    SCENARIO(announcement_of_more_than_memory_holds, ON_ALL),
    SCENARIO(header_out_of_order, ON_TCP),
    SCENARIO(header_or_offer_after_goodbye, ON_TCP),
    SCENARIO(more_eager_tensors_than_it_has_credits_for, ON_TCP),
    SCENARIO(more_announcements_or_tombstones_than_it_has_credits_for, ON_TCP),
    SCENARIO(definition_out_of_turn_or_beyond_the_limits, ON_TCP),
    SCENARIO(short_header_that_does_not_suit_a_definition, ON_TCP),
    SCENARIO(answer_without_an_ask, ON_TCP),
    SCENARIO(receiver_that_releases_credits_and_sends_no_ack_gets_no_more_headers, ON_TCP),
    SCENARIO(write_into_an_offer_that_does_not_allow_it, ON_ALL),
    SCENARIO(write_that_differs_from_its_announcement_or_is_repeated, ON_ALL),
    SCENARIO(empty_tensor_that_is_not_streamed, ON_VERBS | ON_SHM),
    SCENARIO(withdraw_of_a_tensor_that_is_being_written, ON_VERBS),
    SCENARIO(credit_for_more_than_was_sent, ON_TCP),
    SCENARIO(ack_that_goes_back_or_beyond_what_was_sent, ON_TCP),
    SCENARIO(offer_that_has_seen_a_header_never_sent, ON_TCP),
    SCENARIO(second_offer_on_one_channel, ON_TCP),
    SCENARIO(response_of_the_wrong_size_or_repeated, ON_TCP),
    SCENARIO(idle_for_a_tensor_that_was_not_published, ON_TCP),
    {0},
};
