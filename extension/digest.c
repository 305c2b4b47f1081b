/*
 * BLAKE3 for one length of input. A slot is eight chunks, so each lane of a vector hashes one.
 * Three more compressions then join them in a full binary tree.
 */
#include "postgres.h"

#include "digest.h"

#ifdef WORDS_BIGENDIAN
#error "digests are implemented for little-endian machines only"
#endif

#define LANES 8
#define CHUNK_BYTES (SLOT_BYTES / LANES)
#define BLOCK_BYTES 64
#define ROUNDS 7

#define CHUNK_START 1
#define CHUNK_END 2
#define PARENT 4
#define ROOT 8

typedef uint32 Lanes __attribute__((vector_size(LANES * sizeof(uint32))));

/* Inlining is what gives each caller at the end of this file its own instruction set. */
#define INLINED static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

#ifdef __clang__
#define PICK(left, right, ...) __builtin_shufflevector(left, right, __VA_ARGS__)
#else
#define PICK(left, right, ...) __builtin_shuffle(left, right, (Lanes){__VA_ARGS__})
#endif
/* For constants only: GCC 12 spreads a variable lane by lane, and warns about its own work. */
#define EVERY_LANE(word) ((Lanes){0} + (uint32) (word))
#define ROTATE_RIGHT(lanes, bits) ((lanes) >> (bits) | (lanes) << (32 - (bits)))

static const uint32 initial_words[8] = {0x6A09E667, 0xBB67AE85, 0x3C6EF372, 0xA54FF53A,
										0x510E527F, 0x9B05688C, 0x1F83D9AB, 0x5BE0CD19};

/* Each row is the one before it, permuted as the second row shows. */
static const uint8 word_order[ROUNDS][16] = {
	{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15},
	{2, 6, 3, 10, 7, 0, 4, 13, 1, 11, 12, 5, 9, 14, 15, 8},
	{3, 4, 10, 12, 13, 2, 7, 14, 6, 5, 9, 0, 11, 15, 8, 1},
	{10, 7, 12, 9, 14, 3, 13, 15, 4, 0, 11, 2, 5, 8, 1, 6},
	{12, 13, 9, 11, 15, 10, 14, 8, 7, 2, 5, 3, 0, 1, 6, 4},
	{9, 14, 11, 5, 8, 12, 15, 1, 13, 3, 0, 10, 2, 6, 4, 7},
	{11, 15, 5, 0, 1, 9, 8, 6, 14, 10, 2, 12, 3, 4, 7, 13},
};

/* Mixes one word into a column of the 4 by 4 state, or with a slant of 1 into a diagonal. */
INLINED void
mix(Lanes *state, int column, int slant, const Lanes *word, int first_bits, int second_bits)
{
	Lanes *a = &state[column];
	Lanes *b = &state[4 + (column + slant) % 4];
	Lanes *c = &state[8 + (column + 2 * slant) % 4];
	Lanes *d = &state[12 + (column + 3 * slant) % 4];

	*a += *b + *word;
	*d = ROTATE_RIGHT(*d ^ *a, first_bits);
	*c += *d;
	*b = ROTATE_RIGHT(*b ^ *c, second_bits);
}

INLINED void
compress(Lanes *chain, const Lanes *block, const Lanes *counter, const Lanes *flags)
{
	Lanes state[16] = {chain[0],
					   chain[1],
					   chain[2],
					   chain[3],
					   chain[4],
					   chain[5],
					   chain[6],
					   chain[7],
					   EVERY_LANE(initial_words[0]),
					   EVERY_LANE(initial_words[1]),
					   EVERY_LANE(initial_words[2]),
					   EVERY_LANE(initial_words[3]),
					   *counter,
					   EVERY_LANE(0),
					   EVERY_LANE(BLOCK_BYTES),
					   *flags};

	UNROLLED
	for (int round = 0; round < ROUNDS; round++)
	{
		UNROLLED
		for (int slant = 0; slant < 2; slant++)
		{
			const uint8 *order = &word_order[round][8 * slant];

			UNROLLED
			for (int column = 0; column < 4; column++)
				mix(state, column, slant, &block[order[2 * column]], 16, 12);
			UNROLLED
			for (int column = 0; column < 4; column++)
				mix(state, column, slant, &block[order[2 * column + 1]], 8, 7);
		}
	}
	UNROLLED
	for (int i = 0; i < 8; i++)
		chain[i] = state[i] ^ state[i + 8];
}

/* Loads eight words from each chunk, so that words[i] holds the i-th of every chunk. */
INLINED void
load_transposed(Lanes *words, const char *in_first_chunk)
{
	Lanes rows[8];
	Lanes pairs[8];
	Lanes quads[8];

	UNROLLED
	for (int i = 0; i < 8; i++)
	{
		Lanes row;

		memcpy(&row, in_first_chunk + i * CHUNK_BYTES, sizeof(row));
		rows[i] = row;
	}
	UNROLLED
	for (int i = 0; i < 8; i += 2)
	{
		pairs[i] = PICK(rows[i], rows[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
		pairs[i + 1] = PICK(rows[i], rows[i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
	}
	UNROLLED
	for (int i = 0; i < 4; i++)
	{
		int pair = i / 2 * 4 + i % 2;

		quads[2 * i] = PICK(pairs[pair], pairs[pair + 2], 0, 1, 8, 9, 4, 5, 12, 13);
		quads[2 * i + 1] = PICK(pairs[pair], pairs[pair + 2], 2, 3, 10, 11, 6, 7, 14, 15);
	}
	UNROLLED
	for (int i = 0; i < 4; i++)
	{
		words[i] = PICK(quads[i], quads[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
		words[i + 4] = PICK(quads[i], quads[i + 4], 4, 5, 6, 7, 12, 13, 14, 15);
	}
}

INLINED void
hash_slot(const char *slot, char *digest)
{
	const Lanes chunk_numbers = {0, 1, 2, 3, 4, 5, 6, 7};
	const Lanes zeros = {0};
	Lanes chain[8];
	Lanes block[16];

	UNROLLED
	for (int i = 0; i < 8; i++)
		chain[i] = EVERY_LANE(initial_words[i]);
	for (int offset = 0; offset < CHUNK_BYTES; offset += BLOCK_BYTES)
	{
		Lanes flags = zeros;

		if (offset == 0)
			flags = EVERY_LANE(CHUNK_START);
		if (offset == CHUNK_BYTES - BLOCK_BYTES)
			flags = EVERY_LANE(CHUNK_END);
		load_transposed(block, slot + offset);
		load_transposed(block + 8, slot + offset + BLOCK_BYTES / 2);
		compress(chain, block, &chunk_numbers, &flags);
	}
	for (int parents = LANES / 2; parents > 0; parents /= 2)
	{
		Lanes flags = parents == 1 ? EVERY_LANE(PARENT | ROOT) : EVERY_LANE(PARENT);

		UNROLLED
		for (int i = 0; i < 8; i++)
		{
			block[i] = PICK(chain[i], chain[i], 0, 2, 4, 6, 0, 2, 4, 6);
			block[i + 8] = PICK(chain[i], chain[i], 1, 3, 5, 7, 1, 3, 5, 7);
			chain[i] = EVERY_LANE(initial_words[i]);
		}
		compress(chain, block, &zeros, &flags);
	}
	for (size_t i = 0; i < DIGEST_BYTES / sizeof(uint32); i++)
	{
		uint32 word = chain[i][0];

		memcpy(digest + i * sizeof(word), &word, sizeof(word));
	}
}

#ifdef __x86_64__
/* No wider than AVX2 here, but it rotates in one instruction and has twice the registers. */
__attribute__((target("avx512vl"))) static void
hash_slot_avx512(const char *slot, char *digest)
{
	hash_slot(slot, digest);
}

__attribute__((target("avx2"))) static void
hash_slot_avx2(const char *slot, char *digest)
{
	hash_slot(slot, digest);
}
#endif

void
digest_slot(const char *slot, char *digest)
{
#ifdef __x86_64__
	if (__builtin_cpu_supports("avx512vl"))
		hash_slot_avx512(slot, digest);
	else if (__builtin_cpu_supports("avx2"))
		hash_slot_avx2(slot, digest);
	else
#endif
		hash_slot(slot, digest);
}
