package pool

import (
	"net"
	"sync"
	"sync/atomic"

	"github.com/sendling/sendling/internal/message"
)

// probation watches a connection until its first answer. In TLS 1.3 our handshake ends
// before the server has judged our certificate, so its refusal shows only on first use.
type probation struct {
	cfg      *Config
	upstream string
	passed   atomic.Bool

	mu      sync.Mutex
	refusal *message.UpstreamError
}

func (p *probation) begin(cfg *Config, socket net.Conn) {
	p.cfg, p.upstream = cfg, socket.RemoteAddr().String()
	p.passed.Store(cfg.Refusal == nil)
}

func (p *probation) pass() {
	if !p.passed.Load() {
		p.passed.Store(true)
	}
}

// explain returns the refusal behind err if there is one, and otherwise err. A refusal
// is reported once, however many requests it fails.
func (p *probation) explain(err error) error {
	if p.passed.Load() {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.refusal == nil {
		if p.refusal = p.cfg.Refusal(err, p.upstream); p.refusal == nil {
			return err
		}
		p.cfg.Stats.connectFailed.Inc()
	}
	return p.refusal
}
