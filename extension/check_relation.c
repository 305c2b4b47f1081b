/* pg_check_relation: a row for each bad page of one table or index. */
#include "postgres.h"

#include <sys/stat.h>

#include "access/relation.h"
#include "access/xlog.h"
#include "utils/builtins.h"

#include "compat.h"
#include "throttle.h"
#include "verdict.h"

static void
require_readable_storage(Relation relation)
{
	if (!RELKIND_HAS_STORAGE(relation->rd_rel->relkind))
		ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
				errmsg("\"%s\" has no pages of its own", RelationGetRelationName(relation)));
	/* Its owner writes it under no lock that we could take. */
	if (RELATION_IS_OTHER_TEMP(relation))
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("cannot check a temporary relation of another session"));
}

/* Once for a query, which may be checking every relation. */
static void
mention_missing_checksums(FunctionCallInfo fcinfo)
{
	if (DataChecksumsEnabled() || fcinfo->flinfo->fn_extra != NULL)
		return;
	fcinfo->flinfo->fn_extra = MemoryContextAlloc(fcinfo->flinfo->fn_mcxt, 1);
	ereport(NOTICE, errmsg("data checksums are off, so only page headers are checked"));
}

/* Leaves errno alone. */
static bool
next_segment_has_pages(RelationFile file)
{
	int saved_errno = errno;
	struct stat status;

	file.segment++;

	RelationPath path = relation_file_path(&file);
	bool has_pages = stat(path.text, &status) == 0 && status.st_size > 0;

	errno = saved_errno;
	return has_pages;
}

static bool
must_exist(Relation relation, const RelationFile *file)
{
	if (relation->rd_rel->relpersistence == RELPERSISTENCE_UNLOGGED && RecoveryInProgress())
		return false;
	return (file->fork == MAIN_FORKNUM && file->segment == 0) || next_segment_has_pages(*file);
}

static void
fail_to_open(const RelationPath *path)
{
	ereport(ERROR, errcode_for_file_access(), errmsg("could not open file \"%s\": %m", path->text));
}

static void
check_segment(FunctionCallInfo fcinfo, const RelationFile *file, int64 pages)
{
	RelationPath path = relation_file_path(file);

	for (int64 page = 0; page < pages;)
	{
		Verdict verdicts[BATCH_PAGES];
		int asked = throttle_admit(pages - page);
		int judged = judge_pages(file, page, asked, verdicts);

		if (judged < 0)
			fail_to_open(&path);
		throttle_charge(judged);
		for (int i = 0; i < judged; i++)
		{
			if (is_bad(verdicts[i].page.condition))
			{
				Row row = {0};

				row_add_bad_page(&row, file, page + i, &verdicts[i]);
				result_set_add(fcinfo, &row);
			}
		}
		page += asked;
	}
}

/* Each segment's length is fixed when it is reached, so that a slow check does not chase its end.
 */
static void
check_fork(FunctionCallInfo fcinfo, Relation relation, ForkNumber fork)
{
	RelationFile file = {
		.tablespace = RELATION_TABLESPACE(relation),
		.database = RELATION_DATABASE(relation),
		.number = RELATION_FILE_NUMBER(relation),
		.fork = fork,
		.temporary_owner =
			RelationUsesLocalBuffers(relation) ? relation->rd_backend : NOT_TEMPORARY,
	};

	for (;; file.segment++)
	{
		RelationPath path = relation_file_path(&file);
		struct stat status;

		if (stat(path.text, &status) != 0)
		{
			if (errno != ENOENT || must_exist(relation, &file))
				fail_to_open(&path);
			return;
		}
		check_segment(fcinfo, &file, status.st_size / BLCKSZ);
	}
}

PG_FUNCTION_INFO_V1(pgquiet_check_relation);
Datum
pgquiet_check_relation(PG_FUNCTION_ARGS)
{
	bool every_fork = PG_ARGISNULL(1);
	ForkNumber chosen =
		every_fork ? InvalidForkNumber : forkname_to_number(text_to_cstring(PG_GETARG_TEXT_PP(1)));

	result_set_begin(fcinfo);

	/* A query over pg_class may name a relation that has been dropped since. */
	Relation relation =
		PG_ARGISNULL(0) ? NULL : try_relation_open(PG_GETARG_OID(0), AccessShareLock);

	if (relation == NULL)
		return (Datum) 0;
	require_readable_storage(relation);
	mention_missing_checksums(fcinfo);
	for (ForkNumber fork = MAIN_FORKNUM; fork <= MAX_FORKNUM; fork++)
		if (every_fork || fork == chosen)
			check_fork(fcinfo, relation, fork);
	relation_close(relation, AccessShareLock);
	return (Datum) 0;
}
