MODULE_big = pgquiet
OBJS = \
	check_range.o \
	check_relation.o \
	compress.o \
	counters.o \
	digest.o \
	page.o \
	page_check.o \
	pgquiet.o \
	quiet_read.o \
	read_range.o \
	relation_file.o \
	repair.o \
	residency.o \
	results.o \
	scrub_files.o \
	scrub_state.o \
	scrub_views.o \
	scrubber.o \
	settings.o \
	throttle.o

EXTENSION = pgquiet
DATA = pgquiet--1.0.sql pgquiet--1.0--1.1.sql
REGRESS = arguments relations privileges
REGRESS_OPTS = --inputdir=$(srcdir)/test --load-extension=pgquiet

PG_CFLAGS = -Wno-declaration-after-statement $(CFLAGS_VECTORIZE)
# exports.map hides our symbols: loaded libraries share one namespace, and before PostgreSQL 16
# they export every symbol by default.
SHLIB_LINK = -Wl,--version-script=$(srcdir)/exports.map $(filter -llz4 -lzstd,$(LIBS))

PG_CONFIG ?= pg_config
PGXS := $(shell $(PG_CONFIG) --pgxs)
include $(PGXS)

$(OBJS): $(wildcard $(srcdir)/*.h)
page.o: override CFLAGS += $(CFLAGS_UNROLL_LOOPS)
