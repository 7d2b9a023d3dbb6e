package pool

func TimerArmed[C comparable](p *Pool[C]) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.armed
}
