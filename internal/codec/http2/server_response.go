package http2

import (
	"time"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/codec/section"
	"github.com/sendling/sendling/internal/message"
)

func (e *serverExchange) respond(asked section.Question, resp *message.Response) error {
	a, err := section.AnswerFor(asked, resp)
	if err != nil {
		return err
	}
	if e.addedKey {
		resp.Header.Del(section.WebSocketAccept)
	}
	e.toSend = a.ContentLength
	var first part
	if a.Body != nil {
		first = e.pull(a.Body, false)
	}
	if err := e.sendHead(a, &resp.Header, &first); err != nil {
		return err
	}
	if !e.sentEnd {
		e.req.Touch()
		err = e.sendBody(a.Body, first)
	}
	if err == nil && a.OpensTunnel && e.hasBody {
		err = e.awaitTunnelEnd()
	}
	return err
}

// sendHead queues the headers, and with them as much of first as needs no waiting.
func (e *serverExchange) sendHead(a section.Answer, header *message.Header, first *part) error {
	c := e.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	if e.cancelled != nil && e.err == nil {
		e.grantGrace()
	}
	if err := e.awaitHeaderRoom(); err != nil {
		return err
	}
	c.encoder.status(a.Status)
	c.encoder.header(header)
	c.encoder.contentLength(a.ContentLength)
	c.queueHeaders(e.id, a.Body == nil)
	e.replied = true
	if a.Body == nil {
		e.endSending()
	} else {
		e.offer(first)
	}
	return nil
}

// grantGrace lets the reply to a cancelled request, such as a 504, be sent all the same.
func (e *serverExchange) grantGrace() {
	e.inGrace = true
	e.graceTimer = time.AfterFunc(codec.FinalReplyGrace, func() {
		e.conn.mu.Lock()
		defer e.conn.mu.Unlock()
		e.inGrace = false
		e.wake()
	})
}

func (e *serverExchange) sendInterim(status int, header *message.Header) {
	c := e.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	if status/100 != 1 || status == 101 || e.awaitHeaderRoom() != nil || e.replied {
		return
	}
	c.encoder.status(status)
	if header != nil {
		c.encoder.header(header)
	}
	c.queueHeaders(e.id, false)
}
