/* Repeated eager tensors go with short headers. */
#include "scenario.h"

enum {
    FRAME_HEAD = 8,
    CACHE_LINE = 64,
};

/* Delivers a tensor, and returns how its header went. */
static rt_message pass(int key, tensor_kind kind)
{
    run_until_idle();
    transfer *send = post_send(SENDER, RECEIVER, key, kind);
    rt_message header = upcoming(RECEIVER);
    EXPECT(!header.is_short || FRAME_HEAD + next_frame(SENDER, RECEIVER)->length <= CACHE_LINE);
    transfer *receive = post_receive(RECEIVER, SENDER, key, POOL);
    run_until_idle();
    expect_delivery(receive, send);
    return header;
}

static void define(int key, tensor_kind kind)
{
    pass(key, kind);
    pass(key, kind);
    EXPECT(pass(key, kind).is_short);
}

static void tensor_is_defined_the_second_time_and_then_short_in_any_step(void)
{
    EXPECT(pass(STEP_KEY, SMALL).definition == 0);
    rt_message second = pass(NEXT_STEP_KEY, SMALL);
    EXPECT(second.definition == 1 && !second.is_short);
    EXPECT(pass(STEP_KEY, SMALL).is_short);
    EXPECT(pass(NEXT_STEP_KEY, SMALL).is_short);
    EXPECT(pass(PLAIN_KEY, SMALL).is_short);
}

static void another_scope_or_dtype_is_another_definition(void)
{
    define(STEP_KEY, SMALL);
    EXPECT(!pass(SCOPED_KEY, SMALL).is_short);
    EXPECT(!pass(STEP_KEY, SMALL_INTEGERS).is_short);
    EXPECT(pass(STEP_KEY, SMALL_INTEGERS).definition == 2);
    EXPECT(pass(STEP_KEY, SMALL).definition == 1);
}

static void queued_tensor_outlives_its_definition(void)
{
    protocol_of(SENDER)->most_definitions = 1;
    define(STEP_KEY, SMALL_MAPPING);
    transfer *queued = send_one(SMALL_MAPPING);
    for (int sent = 0; sent < 3; sent++)
        pass(SAME_STEP_KEY, SMALL);
    EXPECT(pass(SAME_STEP_KEY, SMALL).is_short);
    expect_delivery(receive_one(SMALL_MAPPING), queued);
}

static void definition_holds_though_its_step_is_aborted(void)
{
    pass(STEP_KEY, SMALL);
    send_one(SMALL);
    abort_step(RECEIVER, STEP_KEY);
    EXPECT(pass(NEXT_STEP_KEY, SMALL).is_short);
}

static void new_link_has_no_definitions(void)
{
    define(STEP_KEY, SMALL);
    cut(RECEIVER, SENDER);
    cut(SENDER, RECEIVER);
    dial(SENDER, RECEIVER, TCP);
    EXPECT(!pass(STEP_KEY, SMALL).is_short);
    EXPECT(pass(STEP_KEY, SMALL).is_short);
}

const scenario definitions[] = {
    SCENARIO(tensor_is_defined_the_second_time_and_then_short_in_any_step, ON_TCP),
    SCENARIO(another_scope_or_dtype_is_another_definition, ON_TCP),
    SCENARIO(queued_tensor_outlives_its_definition, ON_TCP),
    SCENARIO(definition_holds_though_its_step_is_aborted, ON_TCP),
    SCENARIO(new_link_has_no_definitions, ON_TCP),
    {0},
};
