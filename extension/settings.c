#include "postgres.h"

#include "access/xact.h"
#include "datatype/timestamp.h"
#include "postmaster/interrupt.h"

#include "compat.h"
#include "settings.h"

#define MAX_DELAY_MS 10000
#define MAX_COST 10000

Settings settings;

/* The defaults make the scrubber rest for 50 ms after each MiB. */
void
settings_define(void)
{
	DefineCustomRealVariable("pgquiet.cost_delay",
							 "How long a check rests each time it reaches the cost limit.",
							 "Zero turns throttling off.", &settings.cost_delay_ms, 0, 0,
							 MAX_DELAY_MS, PGC_USERSET, GUC_UNIT_MS, NULL, NULL, NULL);
	DefineCustomIntVariable("pgquiet.cost_limit", "The cost that a check may run up between rests.",
							NULL, &settings.cost_limit, 1024 * 1024 / BLCKSZ, 1, MAX_COST,
							PGC_USERSET, 0, NULL, NULL, NULL);
	DefineCustomIntVariable("pgquiet.cost_page", "The cost of checking one page.", NULL,
							&settings.cost_page, 1, 0, MAX_COST, PGC_USERSET, 0, NULL, NULL, NULL);
	DefineCustomRealVariable("pgquiet.scrub_cost_delay",
							 "How long the scrubber rests each time it reaches the cost limit.",
							 "-1 means pgquiet.cost_delay.", &settings.scrub_cost_delay_ms, 50, -1,
							 MAX_DELAY_MS, PGC_SIGHUP, GUC_UNIT_MS, NULL, NULL, NULL);
	DefineCustomIntVariable("pgquiet.scrub_interval",
							"The time from the start of one scrub to the start of the next.",
							"Zero turns the scrubber off.", &settings.scrub_interval_s,
							7 * SECS_PER_DAY, 0, INT_MAX, PGC_SIGHUP, GUC_UNIT_S, NULL, NULL, NULL);
	DefineCustomBoolVariable(
		"pgquiet.always_lock", "Treats every page as a suspect, to measure what locking costs.",
		NULL, &settings.always_lock, false, PGC_SUSET, GUC_NOT_IN_SAMPLE, NULL, NULL, NULL);
	MarkGUCPrefixReserved("pgquiet");
}

/* A session would otherwise wait for the end of its statement, which may be hours away. */
void
settings_reload_if_asked(void)
{
	if (ConfigReloadPending && !IsInParallelMode())
	{
		ConfigReloadPending = false;
		ProcessConfigFile(PGC_SIGHUP);
	}
}
