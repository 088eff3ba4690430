package main

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"sync/atomic"
	"text/tabwriter"
	"time"
)

const (
	pausedStreams = 50
	// headStart is moved at full speed before a stream pauses, so that its window has grown.
	headStart = 8 << 20
)

// pausedCase is one way for the streams of a client's HTTP/2 connection to stall.
type pausedCase struct {
	upload, http2Upstream bool
}

// reportPaused measures what paused streams cost the other streams on their connection,
// and the memory that Sendling holds for them.
func reportPaused(ctx context.Context, r *rig) error {
	w := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	fmt.Fprintf(w, "%d paused\tupstream\tsmall request before, µs\tmeanwhile, µs\tpeak MiB\n", pausedStreams)
	cases := []pausedCase{{false, false}, {false, true}, {true, false}, {true, true}}
	for i, c := range cases {
		r.progress.show("case %d/%d", i+1, len(cases))
		if err := c.report(ctx, r, w); err != nil {
			return fmt.Errorf("%+v: %w", c, err)
		}
	}
	r.progress.clear()
	fmt.Fprintln(w)
	return w.Flush()
}

func (c pausedCase) report(ctx context.Context, r *rig, w io.Writer) (err error) {
	var protocols http.Protocols
	protocols.SetUnencryptedHTTP2(true)
	client := &http.Client{Transport: &http.Transport{Protocols: new(protocols)}}
	protocols.SetHTTP1(true)

	streams := &stalling{paused: make(chan struct{}, pausedStreams)}
	backend := httptest.NewUnstartedServer(streams)
	// With a smaller window for the connection, the backend itself would stall it.
	backend.Config.Protocols, backend.Config.HTTP2 = &protocols, &http.HTTP2Config{MaxReceiveBufferPerStream: 64 << 10, MaxReceiveBufferPerConnection: 4<<20 - 1}
	backend.Start()
	defer backend.Close()
	ctx, cancel := context.WithTimeout(ctx, 5*time.Minute)
	defer cancel()
	streams.done = ctx.Done()

	proxy, err := r.launch(ctx, r.contenders[0], "http", parameters{BackendPort: portOf(backend.Listener), HTTP2Upstream: c.http2Upstream, Endless: true})
	if err != nil {
		return err
	}
	defer proxy.stop()

	before, err := medianLatency(ctx, client, "http://"+proxy.address+"/small")
	if err != nil {
		return err
	}
	if err := streams.start(ctx, client, "http://"+proxy.address, c.upload); err != nil {
		return err
	}
	meanwhile, err := medianLatency(ctx, client, "http://"+proxy.address+"/small")
	if err != nil {
		return err
	}
	if ended := streams.ended.Load(); ended > 0 {
		return fmt.Errorf("%d streams ended instead of pausing", ended)
	}
	held, err := proxy.memory()
	fmt.Fprintf(w, "%s\t%s\t%d\t%d\t%.0f\n", map[bool]string{false: "downloads", true: "uploads"}[c.upload],
		map[bool]string{false: "HTTP/1.1", true: "HTTP/2"}[c.http2Upstream], before.Microseconds(), meanwhile.Microseconds(), held.peak)
	return err
}

// stalling is both ends of endless streams whose reader stops after a head start.
type stalling struct {
	done        <-chan struct{}
	paused      chan struct{}
	sent, ended atomic.Int64
}

// Read is the endless source.
func (s *stalling) Read(p []byte) (int, error) {
	s.sent.Add(int64(len(p)))
	return len(p), nil
}

func (s *stalling) readAndPause(body io.Reader) {
	if _, err := io.CopyN(io.Discard, body, headStart); err == nil {
		s.paused <- struct{}{}
		<-s.done
	}
}

func (s *stalling) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	switch r.URL.Path {
	case "/download":
		_, _ = io.Copy(w, s)
		s.ended.Add(1)
	case "/upload":
		s.readAndPause(r.Body)
	}
}

// start returns once every stream has paused and every buffer on its way is full.
func (s *stalling) start(ctx context.Context, client *http.Client, base string, upload bool) error {
	for range pausedStreams {
		req, err := http.NewRequestWithContext(ctx, http.MethodGet, base+"/download", nil)
		if upload {
			req, err = http.NewRequestWithContext(ctx, http.MethodPost, base+"/upload", s)
		}
		if err != nil {
			return err
		}
		go func() {
			defer s.ended.Add(1)
			if resp, err := client.Do(req); err == nil {
				s.readAndPause(resp.Body)
				_ = resp.Body.Close()
			}
		}()
		select {
		case <-s.paused:
		case <-ctx.Done():
			return fmt.Errorf("a stream never got its head start: %w", ctx.Err())
		}
	}
	for last := int64(0); last != s.sent.Load() && ctx.Err() == nil; time.Sleep(250 * time.Millisecond) {
		last = s.sent.Load()
	}
	return ctx.Err()
}

func medianLatency(ctx context.Context, client *http.Client, url string) (time.Duration, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return 0, err
	}
	times := make([]time.Duration, 2000)
	for i := range times {
		began := time.Now()
		resp, err := client.Do(req)
		if err != nil {
			return 0, err
		}
		if _ = resp.Body.Close(); resp.StatusCode != http.StatusOK {
			return 0, fmt.Errorf("a small request got %s", resp.Status)
		}
		times[i] = time.Since(began)
	}
	slices.Sort(times)
	return times[len(times)/2], nil
}
