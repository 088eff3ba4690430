package http2

import (
	"time"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/message"
)

// question is what a request's response depends on.
type question struct {
	method  string
	upgrade bool
}

// answer is how a response goes on the wire.
type answer struct {
	status        int
	contentLength int64
	body          message.Body
	opensTunnel   bool
}

func answerFor(asked question, resp *message.Response) (answer, error) {
	success := resp.Status/100 == 2
	switch {
	case asked.upgrade && resp.Status == 101:
		return answer{200, message.UnknownLength, resp.Body, true}, nil
	case asked.method == "CONNECT" && success:
		return answer{resp.Status, message.UnknownLength, resp.Body, true}, nil
	case resp.Status < 200 || resp.Status > 999:
		return answer{}, errBadStatus
	case asked.upgrade && success:
		// The upstream ignored the upgrade, but any 2xx would tell the client that it held.
		resp.Status = 502
	}
	a := answer{status: resp.Status, contentLength: resp.ContentLength, body: resp.Body}
	switch {
	case a.status == 204:
		a.body, a.contentLength = nil, message.UnknownLength
	case hasNoContent(asked.method, a.status):
		a.body = nil
	case a.body == nil && a.contentLength > 0:
		return answer{}, errBodyLength
	}
	return a, nil
}

func (e *serverExchange) respond(asked question, resp *message.Response) error {
	a, err := answerFor(asked, resp)
	if err != nil {
		return err
	}
	if e.addedKey {
		resp.Header.Del(websocketAccept)
	}
	e.toSend = a.contentLength
	var first part
	if a.body != nil && a.body.Ready() {
		first = e.pull(a.body)
	}
	if err := e.sendHead(a, &resp.Header, &first); err != nil {
		return err
	}
	if !e.sentEnd {
		e.req.Touch()
		err = e.sendBody(a.body, first)
	}
	if err == nil && a.opensTunnel && e.hasBody {
		err = e.awaitTunnelEnd()
	}
	return err
}

// sendHead queues the headers, and with them as much of first as needs no waiting.
func (e *serverExchange) sendHead(a answer, header *message.Header, first *part) error {
	c := e.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	if e.cancelled != nil && e.err == nil {
		e.grantGrace()
	}
	if err := e.awaitHeaderRoom(); err != nil {
		return err
	}
	c.encoder.status(a.status)
	c.encoder.header(header)
	c.encoder.contentLength(a.contentLength)
	c.queueHeaders(e.id, a.body == nil)
	e.replied = true
	if a.body == nil {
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
