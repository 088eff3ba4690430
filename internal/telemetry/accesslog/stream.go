package accesslog

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"math"
	"time"

	servicev3 "github.com/envoyproxy/go-control-plane/envoy/service/accesslog/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/sendling/sendling/internal/controlplane"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// maxAttempts keeps a message that a server will never take from holding up the rest.
const maxAttempts = 8

// stream is one log on one server, with the goroutine that sends to it. A call is made
// only when there is something to send.
type stream struct {
	key              streamKey
	server           *controlplane.Service
	identifier       *servicev3.StreamAccessLogsMessage_Identifier
	log              *slog.Logger
	written, dropped *stats.Counter
	queue            queue
	// users is guarded by the lock of Sinks.
	users int

	// inUse ends at stop.
	inUse  context.Context
	endUse context.CancelFunc

	// The rest belongs to run. unsent is the next message's entries.
	unsent   entryList
	attempts int
	warned   time.Time
}

func newStream(key streamKey, srv *controlplane.Service, log *slog.Logger, scope stats.Scope) *stream {
	st := &stream{
		key: key, server: srv, log: log.With("log", key.logName, "server", srv.String()),
		written: scope.Counter("logs_written"), dropped: scope.Counter("logs_dropped"),
		queue: queue{sooner: make(chan struct{}, 1)},
	}
	st.inUse, st.endUse = context.WithCancel(context.Background())
	return st
}

// stop makes the stream flush, and end within closeTimeout.
func (st *stream) stop() {
	st.queue.close()
	st.endUse()
}

func (st *stream) run() {
	ctx, release := outlast(st.inUse, closeTimeout)
	defer release()
	session := st.server.Session()
	defer session.Close()

	for last := false; !last && st.prepare(nil); {
		last = st.inUse.Err() != nil
		err := st.call(ctx, session.Begin())
		if err == nil {
			session.Answered()
		}
		st.noteEnd(err)
		_ = session.Retry(st.inUse, err) // It fails only at stop, which leaves one more attempt.
	}
	st.dropped.Add(st.unsent.count + st.queue.take(math.MaxInt).count)
}

// outlast returns a context that ends a while after parent does.
func outlast(parent context.Context, while time.Duration) (_ context.Context, release func()) {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan struct{})
	go func() {
		defer close(done)
		select {
		case <-parent.Done():
		case <-ctx.Done():
		}
		select {
		case <-time.After(while):
			cancel()
		case <-ctx.Done():
		}
	}()
	return ctx, func() {
		cancel()
		<-done
	}
}

// prepare waits until unsent holds entries. It reports false if there will be none, or cancel is closed.
func (st *stream) prepare(cancel <-chan struct{}) bool {
	if st.unsent.count == 0 && st.queue.await(cancel) {
		st.unsent, st.attempts = st.queue.take(maxMessage), 0
	}
	return st.unsent.count > 0
}

// call sends entries until either side ends the call. opened is closed when that has a connection.
func (st *stream) call(ctx context.Context, opened <-chan struct{}) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	client, err := servicev3.NewAccessLogServiceClient(st.server.Conn()).StreamAccessLogs(ctx)
	if err != nil {
		return err
	}
	var outcome error
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		outcome = client.RecvMsg(&servicev3.StreamAccessLogsResponse{})
	}()
	if err = st.sendAll(client, opened, ended); err != nil && !errors.Is(err, io.EOF) {
		cancel()
		<-ended
		return err
	}
	if <-ended; errors.Is(outcome, io.EOF) {
		return nil
	}
	return outcome
}

func (st *stream) sendAll(client servicev3.AccessLogService_StreamAccessLogsClient, opened, ended <-chan struct{}) error {
	// Without a connection, a call would take a message that it may never send.
	select {
	case <-opened:
	case <-ended:
		return io.EOF
	}
	for identifier := st.identifier; st.prepare(ended); identifier = nil {
		if err := client.Send(st.message(identifier)); err != nil {
			return err
		}
		st.written.Add(st.unsent.count)
		st.unsent = entryList{}
	}
	return client.CloseSend()
}

// message passes the encoded entries as unknown fields, which go on the wire as they are.
func (st *stream) message(identifier *servicev3.StreamAccessLogsMessage_Identifier) *servicev3.StreamAccessLogsMessage {
	msg := &servicev3.StreamAccessLogsMessage{Identifier: identifier}
	if st.key.tcp {
		list := &servicev3.StreamAccessLogsMessage_TCPAccessLogEntries{}
		list.ProtoReflect().SetUnknown(st.unsent.encoded)
		msg.LogEntries = &servicev3.StreamAccessLogsMessage_TcpLogs{TcpLogs: list}
	} else {
		list := &servicev3.StreamAccessLogsMessage_HTTPAccessLogEntries{}
		list.ProtoReflect().SetUnknown(st.unsent.encoded)
		msg.LogEntries = &servicev3.StreamAccessLogsMessage_HttpLogs{HttpLogs: list}
	}
	return msg
}

// noteEnd logs only the status, since a server's words may repeat a credential.
func (st *stream) noteEnd(err error) {
	code := status.Code(err)
	st.log.Debug("access log stream ended", "status", code.String())
	if code == codes.Unauthenticated || code == codes.PermissionDenied {
		st.warn("the access log server refuses the call, so entries are lost; check the credential of its grpc_service", code)
	}
	if st.attempts++; st.attempts >= maxAttempts && st.unsent.count > 0 {
		st.dropped.Add(st.unsent.count)
		st.unsent = entryList{}
		st.warn("cannot reach the access log server, so entries are lost", code)
	}
}

func (st *stream) warn(text string, code codes.Code) {
	const every = 10 * time.Minute
	if time.Since(st.warned) > every {
		st.warned = time.Now()
		st.log.Warn(text, "status", code.String())
	}
}
