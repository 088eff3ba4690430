package kubernetes

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/url"
	"strconv"
	"time"

	"github.com/sendling/sendling/internal/backoff"
)

const (
	shortestRetry, longestRetry = 100 * time.Millisecond, 10 * time.Second
	// longestPause bounds a Retry-After, since a deletion goes unseen meanwhile.
	longestPause = 5 * time.Minute
	// steadyWatch is how long a watch must last to show that the server is well.
	steadyWatch = time.Second
	// maxEventSize has room for the largest object, however it is escaped.
	maxEventSize = 8 << 20
)

// errRelist ends a watch that cannot go on from where it is, though nothing has failed.
var errRelist = errors.New("the object must be listed again")

// watcher follows one object, by a list and then watches that select it by name.
type watcher struct {
	selection
	name string
	tell func(sight)

	seen sight
	// position is the resource version from which the next watch starts.
	position string
	failures int
}

func (w *watcher) run(ctx context.Context, inputChanged <-chan struct{}) {
	for {
		// Every failure leads to a new list, which is right even after a restore has set the versions back.
		err := w.follow(ctx)
		if ctx.Err() != nil {
			return
		}
		pause := shortestRetry
		refused, isRefusal := errors.AsType[*refusal](err)
		if isRefusal {
			pause = min(max(pause, refused.pause), longestPause)
		}
		if !errors.Is(err, errRelist) {
			w.seen.failure = err
			w.tell(w.seen)
		}
		w.failures++
		if backoff.Sleep(ctx, pause) != nil {
			return
		}
		select {
		case <-time.After(backoff.Policy{Base: shortestRetry, Max: longestRetry}.Delay(w.failures)):
		case <-inputChanged:
		case <-ctx.Done():
			return
		}
	}
}

// follow returns why it cannot go on.
func (w *watcher) follow(ctx context.Context) error {
	at, namespace, err := w.api.locate(w.namespace)
	if err != nil {
		return err
	}
	if err := w.list(ctx, at, namespace); err != nil {
		return err
	}
	for {
		started := time.Now()
		err := w.watch(ctx, at)
		steady := time.Since(started) >= steadyWatch
		if steady {
			w.failures = 0
		}
		if refused, ok := errors.AsType[*refusal](err); ok && refused.code == http.StatusGone {
			return errRelist
		} else if err != nil {
			return err
		}
		if now, _ := w.api.server(); now != at || !steady {
			return errRelist
		}
	}
}

func (w *watcher) request(namespace string) request {
	return request{
		path:  "/api/v1/namespaces/" + namespace + "/" + string(w.resource),
		query: url.Values{"fieldSelector": {"metadata.name=" + w.name}},
		needs: fmt.Sprintf("the verbs list and watch on %s for %q in namespace %q", w.resource, w.name, namespace),
	}
}

// list names no version, so that a replica that lags cannot bring an old secret back.
func (w *watcher) list(ctx context.Context, at *server, namespace string) error {
	body, err := at.call(ctx, w.request(namespace))
	if err != nil {
		return err
	}
	var list struct {
		Kind     string
		Metadata struct{ ResourceVersion string }
		Items    []object
	}
	kind := w.resource.kind()
	if json.Unmarshal(body, &list) != nil || list.Kind != kind+"List" || list.Metadata.ResourceVersion == "" {
		return at.unexpected(kind + "List")
	}
	w.position, w.seen.namespace, w.seen.object = list.Metadata.ResourceVersion, namespace, nil
	for _, item := range list.Items {
		if item.Metadata.Name == w.name {
			item.Kind, w.seen.object = kind, &item
		}
	}
	// An earlier failure stands until a watch opens, since that may be all that is refused.
	w.tell(w.seen)
	return nil
}

// watch returns nil when the server ends the watch in good order.
func (w *watcher) watch(ctx context.Context, at *server) error {
	span := (w.api.watchSpan + rand.N(w.api.watchSpan)).Truncate(time.Second)
	r := w.request(w.seen.namespace)
	r.query.Set("watch", "true")
	r.query.Set("allowWatchBookmarks", "true")
	r.query.Set("resourceVersion", w.position)
	r.query.Set("timeoutSeconds", strconv.Itoa(int(span.Seconds())))
	ctx, cancel := context.WithTimeout(ctx, span+at.conn.Timeout())
	defer cancel()
	body, err := at.open(ctx, r)
	if err != nil {
		return err
	}
	defer body.Close()
	if w.seen.failure != nil {
		w.seen.failure = nil
		w.tell(w.seen)
	}
	bounded := &io.LimitedReader{R: body}
	for decoder := json.NewDecoder(bounded); ; {
		bounded.N = maxEventSize
		var e event
		switch err := decoder.Decode(&e); {
		case ctx.Err() != nil:
			return errors.New("the API server went silent during a watch")
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return errors.New("the API server broke off a watch, or sent something else than events")
		}
		if err := w.apply(e, at, r); err != nil {
			return err
		}
	}
}

type event struct {
	Type   string
	Object json.RawMessage
}

func (w *watcher) apply(e event, at *server, r request) error {
	if e.Type == "ERROR" {
		var s status
		if json.Unmarshal(e.Object, &s) != nil {
			return at.unexpected("Status")
		}
		return s.refusal(r, "")
	}
	o := new(object)
	if json.Unmarshal(e.Object, o) != nil || o.Kind != w.resource.kind() || o.Metadata.ResourceVersion == "" {
		return at.unexpected(w.resource.kind())
	}
	w.position = o.Metadata.ResourceVersion
	switch {
	case e.Type == "BOOKMARK" || o.Metadata.Name != w.name:
		return nil
	case e.Type == "ADDED" || e.Type == "MODIFIED":
		w.seen.object = o
	case e.Type == "DELETED":
		w.seen.object = nil
	default:
		return at.unexpected("WatchEvent")
	}
	w.tell(w.seen)
	return nil
}
