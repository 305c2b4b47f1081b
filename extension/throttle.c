#include "postgres.h"

#include "miscadmin.h"
#include "pgstat.h"
#include "storage/latch.h"

#include "counters.h"
#include "settings.h"
#include "throttle.h"
#include "verdict.h"

/* One page may cost many times the limit. VACUUM caps its rests in the same way. */
#define LONGEST_REST_IN_DELAYS 4.0

static int balance;
static bool is_scrubber;

void
throttle_as_scrubber(void)
{
	is_scrubber = true;
}

static double
delay_ms(void)
{
	bool has_own = is_scrubber && settings.scrub_cost_delay_ms >= 0;

	return has_own ? settings.scrub_cost_delay_ms : settings.cost_delay_ms;
}

static bool
is_on(void)
{
	return delay_ms() > 0 && settings.cost_page > 0;
}

static int64
rest_microseconds(void)
{
	double delays = Min((double) balance / settings.cost_limit, LONGEST_REST_IN_DELAYS);

	return is_on() ? (int64) (delays * delay_ms() * 1000) : 0;
}

static void
sleep_unless_woken(int64 microseconds)
{
	/* A latch cannot wait for less than a millisecond. */
	if (microseconds < 1000)
	{
		pg_usleep(microseconds);
		return;
	}
	(void) WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, microseconds / 1000,
					 PG_WAIT_EXTENSION);
	ResetLatch(MyLatch);
}

/* The length is worked out again at each waking, so that a reload can cut a rest short. */
static void
rest(void)
{
	int64 rested = 0;

	while (rested < rest_microseconds())
	{
		uint64 started = now_microseconds();

		sleep_unless_woken(rest_microseconds() - rested);

		int64 slept = now_microseconds() - started;

		rested += slept;
		counter_add(SLEEP_MICROSECONDS, slept);
		CHECK_FOR_INTERRUPTS();
		settings_reload_if_asked();
	}
	balance = 0;
}

int
throttle_admit(int64 wanted)
{
	settings_reload_if_asked();
	if (balance >= settings.cost_limit)
		rest();

	int pages = Min(wanted, BATCH_PAGES);

	if (!is_on())
		return pages;

	int affordable = (settings.cost_limit - balance + settings.cost_page - 1) / settings.cost_page;

	return Min(pages, affordable);
}

void
throttle_charge(int pages)
{
	balance = is_on() ? balance + pages * settings.cost_page : 0;
}
