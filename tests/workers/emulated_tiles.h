// What native/src/tiles.h asks of AMX, in plain C++, so that any CPU can test the kernels that use it.
#include <cstdlib>
#include <cstring>

#define EMULATES_TILES

inline thread_local float tile_registers[8][16][16];
inline thread_local bool tiles_have_shapes;

struct UsingTiles {
    UsingTiles() { tiles_have_shapes = true; }
    ~UsingTiles() { tiles_have_shapes = false; }
};

// The processor ends a program that uses a tile without a shape, too.
inline auto& tile_register(int number) {
    if (!tiles_have_shapes) abort();
    return tile_registers[number];
}

template <int T> void clear_tile() { memset(tile_register(T), 0, 1024); }

template <int T, bool = false> void load_tile(const float* from, long row) {
    for (int r = 0; r < 16; r++) memcpy(tile_register(T)[r], from + r * row, 64);
}

template <int T> void store_tile(float* to, long row) {
    for (int r = 0; r < 16; r++) memcpy(to + r * row, tile_register(T)[r], 64);
}

inline float half_of(const float& term, int half) {
    unsigned bits;
    memcpy(&bits, &term, 4);
    bits = half ? bits & 0xffff0000 : bits << 16;
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

template <int SUMS, int LEFT, int RIGHT> void add_tile_product() {
    auto &sums = tile_register(SUMS), &left = tile_register(LEFT), &right = tile_register(RIGHT);
    for (int k = 0; k < 32; k++) {
        float columns[16];
        for (int c = 0; c < 16; c++) columns[c] = half_of(right[k / 2][c], k % 2);
        for (int r = 0; r < 16; r++) {
            const float factor = half_of(left[r][k / 2], k % 2);
#pragma omp simd
            for (int c = 0; c < 16; c++) sums[r][c] += factor * columns[c];
        }
    }
}
