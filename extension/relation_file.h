/* How the files of tables and indexes are named. */
#pragma once

#include "common/relpath.h"
#include "storage/block.h"

#define NOT_TEMPORARY (-1)

/* One segment of one fork. */
typedef struct RelationFile
{
	Oid tablespace;
	Oid database; /* zero for a shared catalog */
	Oid number;
	ForkNumber fork;
	uint32 segment;
	int temporary_owner; /* a backend's number, or NOT_TEMPORARY */
} RelationFile;

/* Relative to the data directory. */
typedef struct RelationPath
{
	char text[128];
} RelationPath;

extern RelationPath relation_file_path(const RelationFile *file);

/* Accepts only what this server could have named a relation that is not temporary. */
extern bool relation_file_parse(const char *path, RelationFile *file);

extern int relation_file_compare(const RelationFile *left, const RelationFile *right);

/* The block number, within its fork, of the file's page with this index. */
static inline BlockNumber
relation_file_block(const RelationFile *file, uint32 page)
{
	return file->segment * (BlockNumber) RELSEG_SIZE + page;
}
