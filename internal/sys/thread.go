package sys

import "runtime"

// A Thread is an operating-system thread that runs one function and then ends,
// so that its affinity never reaches another goroutine.
type Thread struct {
	id   int
	done chan struct{}
}

// StartThread runs f on a thread of its own that is confined to cpus. If that
// cannot be done, f does not run.
func StartThread(cpus []int, f func()) (*Thread, error) {
	t := &Thread{done: make(chan struct{})}
	started := make(chan error)
	var run func(locked chan struct{})
	run = func(locked chan struct{}) {
		runtime.LockOSThread()
		close(locked)
		if onMainThread() {
			// The main thread's affinity passes for the process's, and it cannot
			// end. Occupy it until another goroutine has another thread.
			next := make(chan struct{})
			go run(next)
			<-next
			runtime.UnlockOSThread()
			return
		}
		defer close(t.done)
		t.id = threadID()
		err := SetAffinity(cpus)
		if started <- err; err == nil {
			f()
		}
	}
	go run(make(chan struct{}))
	if err := <-started; err != nil {
		t.Wait()
		return nil, err
	}
	return t, nil
}

// Wait returns when the thread has ended.
func (t *Thread) Wait() {
	<-t.done
	awaitExit(t.id)
}
