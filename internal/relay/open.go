package relay

import (
	"net"
	"strconv"
	"sync"
	"time"

	"github.com/sendling/sendling/internal/bodyedit"
	"github.com/sendling/sendling/internal/message"
)

// Refusal is an answer other than 2xx to a request for a tunnel.
type Refusal struct {
	Status int
}

func (r *Refusal) Error() string {
	return "the tunnel was refused with status " + strconv.Itoa(r.Status)
}

// Tunnel is a request that was accepted, and has yet to be given its client.
type Tunnel struct {
	life   *message.Lifetime
	req    *message.Request
	resp   *message.Response
	upload *upload
}

// Open sends req, a CONNECT or a POST, to next and waits for a 2xx. It fails with a
// [Refusal], or with next's error. It takes over req, sets its body, and cancels it with
// life. No client is read from yet, so a failure can be followed by another request.
//
// The caller must close the tunnel.
func Open(life *message.Lifetime, next message.Handler, req *message.Request) (*Tunnel, error) {
	t := &Tunnel{life: life, req: req, upload: &upload{life: life, started: make(chan struct{}), done: make(chan struct{})}}
	t.upload.abandoned = req.Context()
	req.Body, req.ContentLength = t.upload, message.UnknownLength
	err := life.Watch(&req.Lifetime)
	if err == nil {
		t.resp, err = next.RoundTrip(req)
	}
	if err == nil && t.resp.Status/100 != 2 {
		err = &Refusal{Status: t.resp.Status}
	}
	if err != nil {
		t.Close()
		return nil, err
	}
	return t, nil
}

// Answer returns the headers with which the tunnel was accepted. They are only read, and only until it is closed.
func (t *Tunnel) Answer() message.Header { return t.resp.Header }

// Relay is [Conns] with the tunnel as the upstream, under the life that Open was given.
// It is called at most once. The caller closes client afterwards.
func (t *Tunnel) Relay(client net.Conn, meters Meters) {
	ends := &endpoints{client}
	if cause := t.life.Watch(ends); cause != nil {
		ends.Abort(cause)
		return
	}
	defer func() { _ = t.life.Unwatch(ends) }()
	t.upload.start(client, meters.Received)

	bodyErr, writeErr := copyBody(t.life, client, t.resp.Body, meters.Sent)
	switch {
	case bodyErr != nil:
		t.life.Cancel(bodyErr)
	case peerLeft(writeErr):
		// What the client sent before it left is still to be passed on.
		t.dropUntil(t.upload.done)
	case writeErr != nil:
		t.life.Cancel(writeErr)
	default:
		t.upload.unwanted.voteToLinger()
	}
	select {
	case <-t.upload.done:
	case <-t.life.Context().Done():
	}
}

// dropUntil discards the response, since an upstream that is kept from sending might never
// read what is left for it. One that does not stop is reset soon after uploaded is closed.
func (t *Tunnel) dropUntil(uploaded <-chan struct{}) {
	dropped := make(chan struct{})
	var limiter sync.WaitGroup
	defer limiter.Wait()
	defer close(dropped)
	limiter.Go(func() {
		select {
		case <-dropped:
			return
		case <-uploaded:
		}
		select {
		case <-dropped:
		case <-time.After(lingerTime):
			t.life.Cancel(errPeerLeft)
		}
	})
	var err error
	for err == nil {
		_, err = t.resp.Body.Next()
	}
	if !bodyedit.IsEnd(err) {
		t.life.Cancel(err)
	}
}

// Close ends the exchange, and resets it unless Relay saw it to its end.
func (t *Tunnel) Close() {
	if t.resp != nil {
		t.resp.Close()
	}
	_ = t.life.Unwatch(&t.req.Lifetime)
	t.req.Cancel(message.ErrExchangeOver)
}
