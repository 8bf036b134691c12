/* Counts the rare paths that a run reaches. The oracle does not rely on any of this. */
#ifndef TESTS_PATHS_H
#define TESTS_PATHS_H

#include "world.h"

#define PATHS(PATH)                                                                                \
    PATH(SENT_BEFORE_THE_LINK)                                                                     \
    PATH(SENT_TO_SELF)                                                                             \
    PATH(EAGER_ANNOUNCED_FOR_CREDITS)                                                              \
    PATH(SHORT_HEADER)                                                                             \
    PATH(REDEFINED)                                                                                \
    PATH(EMPTY_ANNOUNCED)                                                                          \
    PATH(BACKLOG_NOTICED)                                                                          \
    PATH(ASK_ANSWERED_BY_ANNOUNCEMENT)                                                             \
    PATH(ASK_ANSWERED_BY_WRITE)                                                                    \
    PATH(ASK_ANSWERED_BY_TOMBSTONE)                                                                \
    PATH(ASK_ANSWERED_BY_NOTHING)                                                                  \
    PATH(ASK_ANSWERED_AFTER_GOODBYE)                                                               \
    PATH(BACKLOG_SENT_AFTER_GOODBYE)                                                               \
    PATH(CREDITS_RETURNED_ALONE)                                                                   \
    PATH(OFFER_CROSSED_A_HEADER)                                                                   \
    PATH(OFFER_VOIDED_BY_COLLISION)                                                                \
    PATH(OFFER_FOR_AN_ABORTED_STEP)                                                                \
    PATH(HEADER_FOR_AN_ABORTED_STEP)                                                               \
    PATH(HEADER_AFTER_CLOSE)                                                                       \
    PATH(WRITE_INTO_OUT_OFFER)                                                                     \
    PATH(WRITE_INTO_POOL_OFFER)                                                                    \
    PATH(WRITE_INTO_RECALLED_OUT)                                                                  \
    PATH(WRITE_INTO_ORPHANED_BUFFER)                                                               \
    PATH(WRITE_INTO_BUFFERLESS_OFFER)                                                              \
    PATH(HEADER_ENDED_A_RECALL)                                                                    \
    PATH(HEADER_VOIDED_AN_UNSENT_OFFER)                                                            \
    PATH(ANSWER_ENDED_A_RECALL)                                                                    \
    PATH(ANSWER_FOR_A_DEAD_OFFER)                                                                  \
    PATH(WITHDRAW_CROSSED_RESPONSE)                                                                \
    PATH(WITHDRAW_OF_UNEXPECTED)                                                                   \
    PATH(WITHDRAW_OF_MATCHED)                                                                      \
    PATH(WITHDRAW_OF_PUBLISHED)                                                                    \
    PATH(WITHDRAWN_MID_STREAM)                                                                     \
    PATH(TENSOR_RESTORED)                                                                          \
    PATH(TOMBSTONE_RESTORED)                                                                       \
    PATH(CANCEL_OF_QUEUED_SEND)                                                                    \
    PATH(CANCEL_OF_MOVING_SEND)                                                                    \
    PATH(MATCH_HANDED_BACK)                                                                        \
    PATH(MATCH_KEPT)                                                                               \
    PATH(MATCH_ASKED_ABOUT)                                                                        \
    PATH(RETRACTED_UNREAD)                                                                         \
    PATH(RETRACTED_AFTER_READ)                                                                     \
    PATH(RETRACT_REFUSED)                                                                          \
    PATH(RETRACTED_MID_READ)                                                                       \
    PATH(LANDED_BY_STREAM)                                                                         \
    PATH(LANDED_BY_WRITE)                                                                          \
    PATH(LANDED_BY_READ)                                                                           \
    PATH(LANDED_BY_MAP)                                                                            \
    PATH(LANDED_UNEXPECTED)                                                                        \
    PATH(LANDED_ABANDONED)                                                                         \
    PATH(EXPOSURE_DEFERRED)                                                                        \
    PATH(EXPOSURE_OUTLIVED_ITS_RDESC)                                                              \
    PATH(RECEIVED_FROM_ANY)                                                                        \
    PATH(RECEIVED_DEAD_INTO_OUT)                                                                   \
    PATH(RECEIVED_SCATTERED_MAPPING)                                                               \
    PATH(RECEIVED_INTO_OUT_BY_BUFFER)                                                              \
    PATH(RECEIVED_DESPITE_CANCEL)                                                                  \
    PATH(RECEIVED_FROM_THE_DEPARTED)                                                               \
    PATH(MISMATCHED_OUT)                                                                           \
    PATH(MISMATCHED_DTYPE)                                                                         \
    PATH(REFUSED_FOR_MEMORY)                                                                       \
    PATH(LINK_DROPPED_FOR_MEMORY)                                                                  \
    PATH(ABORTED_AFTER_MATCH)                                                                      \
    PATH(CLOSED_AFTER_MATCH)                                                                       \
    PATH(LOST_AFTER_MATCH)                                                                         \
    PATH(LOST_BEFORE_MATCH)                                                                        \
    PATH(ANY_SOURCE_LOST)                                                                          \
    PATH(UNREACHABLE)                                                                              \
    PATH(FENCED_WITH_CANCEL_PENDING)                                                               \
    PATH(LINKED_AT_ONE_END)                                                                        \
    PATH(REINCARNATED)                                                                             \
    PATH(TOMBSTONE_TAKEN)                                                                          \
    PATH(TOMBSTONE_VOIDED_AN_OFFER)                                                                \
    PATH(PROMISE_BROKEN_BEFORE_THE_LINK)                                                           \
    PATH(LOST_THOUGH_LINKED_AGAIN)                                                                 \
    PATH(RELINKED)                                                                                 \
    PATH(FINISHED)                                                                                 \
    PATH(DRAINED)                                                                                  \
    PATH(FORGERY_REFUSED)                                                                          \
    PATH(FORGERY_TAKEN)

#define PATH_CONSTANT(name) name,
typedef enum path {
    PATHS(PATH_CONSTANT) PATH_COUNT
} path;

void count(path reached);
/* These three look before the state machine acts. */
void count_message(int from, int to, const rt_message *message);
void count_rdesc(const rt_rdesc *rdesc);
void count_retraction(claim_state claim, bool force);
void count_cancel(const rt_op *before, rt_status answer);
void count_ending(const transfer *ended);
/* Prints the counts. False if a path was never reached. */
bool report_paths(void);

#endif
