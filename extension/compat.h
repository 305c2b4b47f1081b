/*
 * Macros and typedefs that let the extension compile against PostgreSQL 14 to 19, between which
 * some C functions, types and struct fields were renamed.
 */
#pragma once

#include "access/xlog.h"
#if PG_VERSION_NUM >= 150000
#include "access/xlogrecovery.h"
#endif
#include "storage/buf_internals.h"
#include "utils/guc.h"
#include "utils/rel.h"
#if PG_VERSION_NUM >= 160000
#include "varatt.h"
#endif

#if PG_VERSION_NUM < 140000 || PG_VERSION_NUM >= 200000
#error "pgquiet relies on the buffer locking rules of PostgreSQL 14 to 19"
#endif

#if PG_VERSION_NUM < 150000
#define MarkGUCPrefixReserved EmitWarningsOnPlaceholders
#define GetFlushRecPtr(timeline) (*(timeline) = ThisTimeLineID, GetFlushRecPtr())
#endif

#if PG_VERSION_NUM < 160000
typedef RelFileNode RelFileLocator;
#define InitBufferTag(tag, locator, fork, block) INIT_BUFFERTAG(*(tag), *(locator), fork, block)
#define RELATION_TABLESPACE(relation) ((relation)->rd_node.spcNode)
#define RELATION_DATABASE(relation) ((relation)->rd_node.dbNode)
#define RELATION_FILE_NUMBER(relation) ((relation)->rd_node.relNode)
#else
#define RELATION_TABLESPACE(relation) ((relation)->rd_locator.spcOid)
#define RELATION_DATABASE(relation) ((relation)->rd_locator.dbOid)
#define RELATION_FILE_NUMBER(relation) ((relation)->rd_locator.relNumber)
#endif

#if PG_VERSION_NUM < 170000
#define INVALID_PROC_NUMBER InvalidBackendId
#endif

/* The flags of a shared buffer, which share a word with its reference count. */
#if PG_VERSION_NUM < 190000
#define BUFFER_STATE(id) pg_atomic_read_u32(&GetBufferDescriptor(id)->state)
#else
#define BUFFER_STATE(id) pg_atomic_read_u64(&GetBufferDescriptor(id)->state)
#endif
