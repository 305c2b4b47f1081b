/* Cost-based throttling of checks, after VACUUM's. The balance belongs to the process. */
#pragma once

/*
 * Rests if the cost limit has been reached, then returns how many of the wanted pages the next
 * batch may have. The caller must hold no buffer, as this may sleep or throw.
 */
extern int throttle_admit(int64 wanted);
extern void throttle_charge(int pages);

/* Makes pgquiet.scrub_cost_delay apply to this process. */
extern void throttle_as_scrubber(void);
