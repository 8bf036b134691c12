/* The cases about publishing and fetching. Each returns whether its trouble has struck. */
#ifndef TESTS_FETCHES_H
#define TESTS_FETCHES_H

#include <stdbool.h>

bool a_fetch_gets_one_version_whole(void);
bool cut_links_leave_nothing_of_a_fetch(void);
bool closing_ends_every_fetch_and_publication(void);
bool a_fetch_fails_if_its_link_is_replaced_while_it_plans(void);
bool a_lease_ends_if_its_link_is_replaced_while_it_is_served(void);
bool a_reader_that_freezes_as_it_opens_delays_no_other(void);

#endif
