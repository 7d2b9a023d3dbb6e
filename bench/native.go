//go:build linux && cgo

package main

/*
#cgo CFLAGS: -O2
#cgo LDFLAGS: -Wl,--no-as-needed -lc -ljemalloc -lmimalloc -ltcmalloc_minimal -ldl
#include <dlfcn.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
	void *(*malloc)(size_t);
	void (*free)(void *);
} peer;

// Each library is linked in, so that its thread-local storage is the fast kind.
static peer find(const char *library) {
	void *h = dlopen(library, RTLD_NOW | RTLD_NOLOAD);
	return h ? (peer){dlsym(h, "malloc"), dlsym(h, "free")} : (peer){0};
}

#define ONE(name, at) static peer name(void) { return find(at); }
ONE(jemalloc, "libjemalloc.so.2")
ONE(mimalloc, "libmimalloc.so.2")
ONE(tcmalloc, "libtcmalloc_minimal.so.4")

static uintptr_t get(peer *p, size_t n) { return (uintptr_t)p->malloc(n); }
static void put(peer *p, uintptr_t b) { p->free((void *)b); }

static void pairs(peer *p, size_t n, long times) {
	while (times--) p->free(p->malloc(n));
}

static uintptr_t touched(peer *p, size_t n) {
	volatile char *b = p->malloc(n);
	b[0] = 1;
	return (uintptr_t)b;
}

static void churn(peer *p, uintptr_t *live, const int32_t *slots, const int32_t *sizes, long n) {
	for (long i = 0; i < n; i++) {
		p->free((void *)live[slots[i]]);
		live[slots[i]] = touched(p, sizes[i]);
	}
}

static void produce(peer *p, uintptr_t *batch, const int32_t *sizes, long n) {
	for (long i = 0; i < n; i++) batch[i] = touched(p, sizes[i]);
}

static void consume(peer *p, uintptr_t *batch, long n) {
	for (long i = 0; i < n; i++) p->free((void *)batch[i]);
}
*/
import "C"

import "log"

// A cPeer is a C allocator. Its loops run in C, with one cgo call for all.
type cPeer struct {
	name string
	p    *C.peer
}

type cBlock = C.uintptr_t

func cPeers() []cPeer {
	peers := []cPeer{{"jemalloc", new(C.jemalloc())}, {"mimalloc", new(C.mimalloc())}, {"tcmalloc", new(C.tcmalloc())}}
	for _, peer := range peers {
		if peer.p.malloc == nil {
			log.Fatalf("bench: %s is not loaded", peer.name)
		}
	}
	return peers
}

func (c cPeer) pairThroughCgo(n int) { C.put(c.p, C.get(c.p, C.size_t(n))) }
func (c cPeer) pairs(n, times int)   { C.pairs(c.p, C.size_t(n), C.long(times)) }

func (c cPeer) churn(live []cBlock, slots, sizes []int32) {
	C.churn(c.p, &live[0], (*C.int32_t)(&slots[0]), (*C.int32_t)(&sizes[0]), C.long(len(slots)))
}

func (c cPeer) produce(batch []cBlock, sizes []int32) {
	C.produce(c.p, &batch[0], (*C.int32_t)(&sizes[0]), C.long(len(batch)))
}

func (c cPeer) consume(batch []cBlock) { C.consume(c.p, &batch[0], C.long(len(batch))) }
