package numa

import (
	"fmt"
	"runtime"
	"slices"

	"github.com/nearmem/nearmem/internal/sys"
	"github.com/nearmem/nearmem/topology"
)

// RunOn calls f on a thread that is confined to the given CPUs and ends with f,
// so no other goroutine is affected. A panic in f is raised again in the caller.
// If the CPUs are not all within the process's affinity, or the system cannot
// pin ([errors.ErrUnsupported]), f is not called.
func RunOn(cpus topology.Set, f func()) error {
	if cpus.Empty() {
		return fmt.Errorf("numa: run on no CPUs: %w", ErrInvalid)
	}
	var raised any
	returned := false
	thread, err := sys.StartThread(slices.Collect(cpus.All()), func() {
		defer func() { raised = recover() }()
		f()
		returned = true
	})
	if err != nil {
		return fmt.Errorf("numa: run on CPUs %v: %w", cpus, err)
	}
	thread.Wait()
	if raised != nil {
		panic(raised)
	}
	if !returned {
		runtime.Goexit()
	}
	return nil
}
