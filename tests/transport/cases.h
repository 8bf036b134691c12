/* What every transport must do. A case passes over what the lane's capabilities leave out. */
#ifndef TESTS_TRANSPORT_CASES_H
#define TESTS_TRANSPORT_CASES_H

#include "transport/rig.h"

/* clang-format off */
#define CASES(CASE) \
    CASE(frames_keep_their_order) \
    CASE(frames_may_be_empty_or_of_the_longest) \
    CASE(capabilities_are_consistent) \
    CASE(frames_wait_for_a_lane_that_starts_late) \
    CASE(a_full_lane_refuses_and_then_has_room) \
    CASE(two_full_lanes_both_drain) \
    CASE(a_full_lane_can_sleep) \
    CASE(a_full_lane_learns_that_its_peer_has_gone) \
    CASE(streams_arrive_whole) \
    CASE(streams_arrive_whole_in_a_sink) \
    CASE(a_source_can_be_given_up_inside_a_chunk) \
    CASE(puts_land_and_are_done_once) \
    CASE(puts_may_be_of_the_longest) \
    CASE(a_put_out_of_bounds_fails_the_lane) \
    CASE(a_put_to_deregistered_memory_fails_the_lane) \
    CASE(no_put_lands_after_the_receiver_has_fenced) \
    CASE(no_put_reads_its_source_after_the_sender_has_fenced) \
    CASE(gets_read_what_is_published) \
    CASE(a_claim_is_delivered_or_withdrawn) \
    CASE(claims_run_out_and_come_back) \
    CASE(the_peers_heap_can_be_mapped_within_its_bounds) \
    CASE(an_armed_source_is_woken_by_each_frame) \
    CASE(an_idle_lane_lets_its_thread_sleep) \
    CASE(a_frame_that_comes_just_before_arming_is_not_missed) \
    CASE(failure_comes_after_what_had_arrived) \
    CASE(a_fenced_lane_is_silent_and_its_peer_sees_it_end) \
    CASE(a_forked_child_lets_go_without_harm) \
    CASE(a_lane_can_be_closed_at_any_step_and_after_its_poller) \
    CASE(an_address_of_the_wrong_length_is_refused)
/* clang-format on */

#define DECLARE(name) void name(void);
CASES(DECLARE)
#undef DECLARE

/* puts.c. Starts the ends and registers `source` and `target`. False if the lane has no puts. */
bool start_putting(void);
rt_put put_of(uint32_t immediate, uint64_t offset, uint32_t length);
/* From `a`, once it has room. */
void put(rt_put what);

#endif
