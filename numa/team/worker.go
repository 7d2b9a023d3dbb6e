package team

import (
	"errors"
	"fmt"
	"iter"
	"runtime/debug"
	"sync/atomic"

	"github.com/nearmem/nearmem/topology"
)

// A Worker is one member of a team. Its methods may be called only by the
// function that [Team.Run] gave it to, on that goroutine.
type Worker struct {
	team        *Team
	id, domain  int
	rank, peers int // within the domain
	cpus        topology.Set
	wake        chan struct{}

	tickets *tickets
	ticket  int64 // the first of the next loop
	_       [128]byte
}

// tickets numbers the pieces of all of a domain's loops in one run.
type tickets struct {
	_    [128]byte
	next atomic.Int64
	_    [128]byte
}

// ID returns the worker's index in the team. A domain's workers are consecutive.
func (w *Worker) ID() int { return w.id }

// NumDomains returns the number of domains in the team.
func (w *Worker) NumDomains() int { return len(w.team.domains) }

// Domain returns the index of the worker's domain in [Team.Domains].
func (w *Worker) Domain() int { return w.domain }

// Rank returns the worker's index within its domain, and how many workers that has.
func (w *Worker) Rank() (rank, of int) { return w.rank, w.peers }

// Barrier returns when every worker of the team has called it. What any worker
// wrote before it, all can read after it.
func (w *Worker) Barrier() {
	if !w.team.barrier.wait() {
		// If another worker failed, its error is there already.
		w.team.fail(errMismatch)
		panic(errMismatch)
	}
}

var errMismatch = errors.New("team: some workers returned while others waited at a barrier")

// Portion returns this worker's fixed part of n items that the whole team divides evenly.
func (w *Worker) Portion(n int) (lo, hi int) {
	size := len(w.team.workers)
	at := func(id int) int { return n/size*id + min(id, n%size) }
	return at(w.id), at(w.id + 1)
}

// Share yields ranges of up to grain items, from 0 to n, as this worker gets to
// them; the other workers of its domain get the rest. Each domain runs the whole
// loop by itself.
//
// Every worker of a domain must start the same loops in the same order, and not
// one inside another. Loops need no barrier between them unless one reads what
// another wrote. A break ends the loop for the whole domain: ranges that nobody
// has started yet are skipped.
func (w *Worker) Share(n, grain int) iter.Seq2[int, int] {
	return func(yield func(lo, hi int) bool) { w.share(n, max(grain, 1), yield) }
}

func (w *Worker) share(n, grain int, yield func(lo, hi int) bool) {
	if n <= 0 {
		return
	}
	// A worker leaves a loop only once all its tickets are gone, so the counter
	// is never behind the first ticket of the loop that the worker is in.
	first, next := w.ticket, &w.tickets.next
	w.ticket += int64((n-1)/grain + 1)
	end := w.ticket
	if end < first {
		panic("team: the loops of one run have more than 2^63 ranges")
	}
	defer func() { // After a break, or a panic.
		for ticket := next.Load(); ticket < end && !next.CompareAndSwap(ticket, end); {
			ticket = next.Load()
		}
	}()
	for ticket := next.Load(); ticket < end; ticket = next.Load() {
		if lo := int(ticket-first) * grain; next.CompareAndSwap(ticket, ticket+1) && !yield(lo, lo+min(grain, n-lo)) {
			return
		}
	}
}

// A PanicError is a worker's panic or memory fault.
type PanicError struct {
	Worker int
	Value  any // what recover returned
	Stack  []byte
}

// Error names the worker and the panic, on one line.
func (e *PanicError) Error() string {
	if fault, ok := e.Value.(interface{ Addr() uintptr }); ok {
		return fmt.Sprintf("team: worker %d: memory fault at %#x (freed memory, or a mapped file that was truncated)", e.Worker, fault.Addr())
	}
	return fmt.Sprintf("team: worker %d panicked: %v", e.Worker, e.Value)
}

// Unwrap returns the panic's value if that is an error.
func (e *PanicError) Unwrap() error {
	err, _ := e.Value.(error)
	return err
}

func (w *Worker) serve(wake chan struct{}) {
	debug.SetPanicOnFault(true)
	for range wake {
		w.run(wake)
	}
}

func (w *Worker) run(wake chan struct{}) {
	t, returned := w.team, false
	defer func() {
		value := recover()
		exiting := !returned && value == nil
		switch {
		case exiting:
			t.fail(fmt.Errorf("team: worker %d called runtime.Goexit", w.id))
		case value != nil:
			t.fail(&PanicError{w.id, value, debug.Stack()})
		}
		// No further barrier can complete without this worker.
		t.barrier.abandon()
		if t.running.Add(-1) == 0 {
			t.done <- struct{}{}
		}
		if exiting { // It cannot be stopped, but it can be put off until Close.
			w.serve(wake)
		}
	}()
	t.job(w)
	returned = true
}

// fail records the first error of a run.
func (t *Team) fail(err error) { t.failure.CompareAndSwap(nil, &err) }
