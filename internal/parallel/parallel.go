// Package parallel runs numbered jobs on a few goroutines.
package parallel

import (
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
)

// Width is how many goroutines For uses at most. Beyond this many, page faults
// and reads wait for the kernel's locks and for memory, not for a CPU.
func Width() int { return min(runtime.GOMAXPROCS(0), 32) }

// For calls job(0) to job(n-1), starting them in order, and returns the first
// error, after which no further job starts. A single job runs on the calling
// goroutine. A panic in a job is raised again in the caller.
func For(n int, job func(i int) error) error {
	if n == 1 {
		return job(0)
	}
	var (
		next    atomic.Int64
		once    sync.Once
		failure error
		raised  any
		wg      sync.WaitGroup
	)
	fail := func(err error, panicked any) {
		next.Store(int64(n))
		once.Do(func() { failure, raised = err, panicked })
	}
	for range min(n, Width()) {
		wg.Go(func() {
			for i := int(next.Add(1) - 1); i < n; i = int(next.Add(1) - 1) {
				returned := false
				func() {
					defer func() {
						if !returned {
							fail(fmt.Errorf("job %d ended its goroutine", i), recover())
						}
					}()
					if err := job(i); err != nil {
						fail(err, nil)
					}
					returned = true
				}()
				// Jobs are mostly long system calls, which keep their P from the
				// garbage collector's workers until the runtime notices.
				runtime.Gosched()
			}
		})
	}
	wg.Wait()
	if raised != nil {
		panic(raised)
	}
	return failure
}
