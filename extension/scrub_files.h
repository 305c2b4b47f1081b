/* The relation files of the whole cluster, found without connecting to any database. */
#pragma once

#include "relation_file.h"

typedef struct ListedFile
{
	RelationFile file;
	uint32 pages;
} ListedFile;

typedef struct FileList
{
	ListedFile *files; /* in the order of relation_file_compare */
	size_t count;
	size_t room;
	int unreadable_directories; /* each has been logged */
} FileList;

/* The caller frees the files. */
extern FileList scrub_files_list(void);
