//go:build linux && cgo

package main

import (
	"fmt"
	"math"
	"math/bits"
	"math/rand/v2"
	"runtime"
	"sync"

	"modernc.org/memory"

	"github.com/nearmem/nearmem/alloc"
	"github.com/nearmem/nearmem/internal/units"
	"github.com/nearmem/nearmem/numa"
)

// classPool is what Go programs use today: a sync.Pool for each power of two.
type classPool [32]sync.Pool

func (p *classPool) get(n int) *[]byte {
	class := bits.Len(uint(n - 1))
	if b, ok := p[class].Get().(*[]byte); ok {
		*b = (*b)[:n]
		return b
	}
	return new(make([]byte, n, 1<<class))
}

func (p *classPool) put(b *[]byte) { p[bits.Len(uint(cap(*b)-1))].Put(b) }

// perOp returns a runner that times loop on several goroutines at once, for
// about 10 ms, and gives the nanoseconds of one iteration.
func perOp(name string, goroutines int, loop func(times int)) runner {
	times := 1
	measure := func() float64 {
		var wg sync.WaitGroup
		each := make([]float64, goroutines)
		for g := range each {
			wg.Go(func() { each[g] = nanoseconds(func() { loop(times) }) })
		}
		wg.Wait()
		total := 0.0
		for _, ns := range each {
			total += ns
		}
		return total / float64(goroutines*times)
	}
	for measure(); measure()*float64(times) < 10e6; {
		times *= 2
	}
	return runner{name, measure}
}

var escaped []byte

func pairs() {
	a := must(alloc.New(alloc.Options{}))
	heap := must(a.Heap(numa.Policy{}))
	for _, n := range []int{64, 4 << 10, 32 << 10, 256 << 10, 4 << 20, 64 << 20} {
		for g := 1; g <= 2; g++ {
			var classes classPool
			var modernc memory.Allocator
			var mu sync.Mutex // It is not safe for concurrent use.
			runners := []runner{
				perOp("nearmem", g, func(times int) {
					for range times {
						if b, err := a.Alloc(n); err != nil || b.Free() != nil {
							panic(err)
						}
					}
				}),
				perOp("sync.Pool", g, func(times int) {
					for range times {
						classes.put(classes.get(n))
					}
				}),
				perOp("cache", g, func(times int) {
					c := heap.NewCache()
					defer c.Close()
					for range times {
						if b, err := c.Alloc(n); err != nil || c.Free(b) != nil {
							panic(err)
						}
					}
				}),
				perOp("modernc", g, func(times int) {
					for range times {
						mu.Lock()
						check(modernc.UintptrFree(must(modernc.UintptrMalloc(n))))
						mu.Unlock()
					}
				}),
			}
			for _, c := range cPeers() {
				runners = append(runners, perOp(c.name, g, func(times int) { c.pairs(n, times) }), perOp("cgo "+c.name, g, func(times int) {
					for range times {
						c.pairThroughCgo(n)
					}
				}))
			}
			m := race(15, runners...)
			// Its garbage would empty the sync.Pool and slow the others down.
			m["make"] = race(3, perOp("make", g, func(times int) {
				for range times {
					escaped = make([]byte, n)
				}
			}))["make"]
			runtime.GC()

			work := fmt.Sprintf("pair, %s x%d", units.Bytes(n), g)
			atMost(work, figures(m, "ns", "nearmem", "sync.Pool", "modernc", "make"), m["nearmem"]/m["sync.Pool"], 1.25)
			atLeast("  through cgo", figures(m, "ns", "cgo jemalloc", "cgo mimalloc", "cgo tcmalloc"),
				min(m["cgo jemalloc"], m["cgo mimalloc"], m["cgo tcmalloc"])/m["nearmem"], 3.5)
			if native := figures(m, "ns", "cache", "tcmalloc", "mimalloc", "jemalloc"); n <= 32<<10 {
				atMost("  worker's cache, native C", native, m["cache"]/m["tcmalloc"], 1.25)
			} else {
				note("  worker's cache, native C", native)
			}
		}
	}
	check(a.Close())
}

// script returns n random slots below live, and log-uniform sizes from 64 B to 1 MiB.
func script(n, live int) (slots, sizes []int32) {
	r := rand.New(rand.NewPCG(1, 1))
	for range n {
		slots, sizes = append(slots, r.Int32N(int32(live))), append(sizes, int32(64*math.Pow(1<<14, r.Float64())))
	}
	return slots, sizes
}

func touched(a *alloc.Allocator, n int32) alloc.Block {
	b, err := a.Alloc(int(n))
	if err != nil {
		panic(err)
	}
	b.Bytes()[0] = 1
	return b
}

func churn() {
	const blocks, steps = 4096, 1 << 18
	slots, sizes := script(steps, blocks)
	a, live := must(alloc.New(alloc.Options{})), make([]alloc.Block, blocks)
	for i := range live {
		live[i] = touched(a, sizes[i])
	}
	runners := []runner{{"nearmem", func() float64 {
		return nanoseconds(func() {
			for i, slot := range slots {
				if err := live[slot].Free(); err != nil {
					panic(err)
				}
				live[slot] = touched(a, sizes[i])
			}
		}) / steps
	}}}
	for _, c := range cPeers() {
		live := make([]cBlock, blocks)
		defer c.consume(live)
		runners = append(runners, runner{c.name, func() float64 { return nanoseconds(func() { c.churn(live, slots, sizes) }) / steps }})
	}
	runtime.LockOSThread() // The peers' caches belong to a thread.
	defer runtime.UnlockOSThread()
	m := race(21, runners...)
	atMost("churn", figures(m, "ns", "nearmem", "mimalloc", "tcmalloc", "jemalloc"), m["nearmem"]/m["mimalloc"], 1)

	var now, peak, sum int64
	held := make([]int32, blocks)
	for i, b := range live {
		held[i] = int32(len(b.Bytes()))
		now += int64(held[i])
	}
	for i, slot := range slots {
		now, held[slot] = now+int64(sizes[i]-held[slot]), sizes[i]
		peak, sum = max(peak, now), sum+now
	}
	resident := must(must(a.Heap(numa.Policy{})).Residency()).Resident
	atMost("  resident over peak live", fmt.Sprintf("resident %s; live %s at the peak, %s on average",
		units.Bytes(resident), units.Bytes(peak), units.Bytes(sum/steps)), float64(resident)/float64(peak), 1.12)
	for _, b := range live {
		check(b.Free())
	}
	check(a.Close())
}

// pipeline has one thread fill batches and another empty them, and returns the
// nanoseconds for each block.
func pipeline[B any](name string, sizes []int32, produce func(batch []B, sizes []int32), consume func(batch []B)) runner {
	const size, batches = 256, 8
	empty, full, start, done := make(chan []B, batches), make(chan []B, batches), make(chan bool), make(chan bool)
	for range batches {
		empty <- make([]B, size)
	}
	go func() {
		runtime.LockOSThread()
		for range start {
			for i := 0; i < len(sizes); i += size {
				batch := <-empty
				produce(batch, sizes[i:])
				full <- batch
			}
		}
	}()
	go func() {
		runtime.LockOSThread()
		for {
			for range len(sizes) / size {
				batch := <-full
				consume(batch)
				empty <- batch
			}
			done <- true
		}
	}()
	return runner{name, func() float64 { return nanoseconds(func() { start <- true; <-done }) / float64(len(sizes)) }}
}

func handoff() {
	_, sizes := script(1<<18, 1)
	a := must(alloc.New(alloc.Options{}))
	runners := []runner{pipeline("nearmem", sizes, func(batch []alloc.Block, sizes []int32) {
		for i := range batch {
			batch[i] = touched(a, sizes[i])
		}
	}, func(batch []alloc.Block) {
		for _, b := range batch {
			check(b.Free())
		}
	})}
	for _, c := range cPeers() {
		runners = append(runners, pipeline(c.name, sizes, c.produce, c.consume))
	}
	m := race(11, runners...)
	atMost("producer and consumer", figures(m, "ns", "nearmem", "mimalloc", "tcmalloc", "jemalloc"), m["nearmem"]/m["mimalloc"], 1)
	check(a.Close())
}
