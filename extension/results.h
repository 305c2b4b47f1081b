/* Building the rows that SQL functions return. */
#pragma once

#include "fmgr.h"

#define MAX_COLUMNS 16

typedef struct Row
{
	int columns;
	Datum values[MAX_COLUMNS];
	bool nulls[MAX_COLUMNS];
} Row;

/* Adds the value, or NULL if it is not present. */
extern void row_add_if(Row *row, bool present, Datum value);
extern void row_add(Row *row, Datum value);
/* Adds NULL for a null pointer. */
extern void row_add_text(Row *row, const char *string);

extern Datum row_as_result(Row *row, FunctionCallInfo fcinfo);

/* For functions that return a set. Adding a row frees its values. */
extern void result_set_begin(FunctionCallInfo fcinfo);
extern void result_set_add(FunctionCallInfo fcinfo, Row *row);
