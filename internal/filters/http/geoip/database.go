package geoip

import (
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"runtime/debug"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/oschwald/maxminddb-golang/v2"
	"golang.org/x/net/http/httpguts"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// lookInterval is the least time between two looks at whether a file was replaced.
const lookInterval = time.Second

// database is one file, which is mapped into memory and so shared by every filter that names it.
type database struct {
	kind, path string
	facts      []fact

	// mu keeps the file mapped during a lookup. The last reader is left to the garbage collector,
	// which unmaps it, since a request may outlive its filter's release.
	mu     sync.RWMutex
	reader *maxminddb.Reader

	// looking guards seen, which is the file as it was when it was last tried.
	looking  sync.Mutex
	seen     os.FileInfo
	lastLook atomic.Pointer[time.Time]

	log                                            *slog.Logger
	total, hits, failures, reloads, reloadFailures *stats.Counter
	built                                          *stats.Gauge
}

func (db *database) compile(ctx extension.Context) {
	scope := ctx.Stats.Sub("maxmind").Sub(db.kind)
	db.total, db.hits, db.failures = scope.Counter("total"), scope.Counter("hit"), scope.Counter("lookup_error")
	db.reloads, db.reloadFailures, db.built = scope.Counter("db_reload_success"), scope.Counter("db_reload_error"), scope.Gauge("db_build_epoch")
	db.log = ctx.Log().With("component", "geoip", "path", db.path)
	db.lastLook.Store(new(time.Now()))

	var err error
	if db.seen, err = os.Stat(db.path); err == nil {
		db.reader, err = db.open()
	}
	if err != nil {
		ctx.Field(db.kind+"_path").Failf("name a MaxMind database, which ends in .mmdb", "the database cannot be read: %v", err)
	}
}

func (db *database) open() (reader *maxminddb.Reader, err error) {
	if !db.seen.Mode().IsRegular() {
		return nil, errors.New("it is not a regular file")
	}
	err = survivingTruncation(func() (err error) {
		reader, err = maxminddb.Open(db.path)
		return err
	})
	if err == nil {
		db.built.Set(int64(reader.Metadata.BuildEpoch))
	}
	return reader, err
}

// survivingTruncation fails if the file is cut short under read, which would otherwise end the process.
func survivingTruncation(read func() error) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if fault := recover(); fault != nil {
			err = fmt.Errorf("the file changed while it was read: %v", fault)
		}
	}()
	return read()
}

// describe adds what is known of ip, and reports false if the database cannot be read.
func (db *database) describe(ip netip.Addr, header *message.Header) bool {
	if time.Since(*db.lastLook.Load()) >= lookInterval && db.looking.TryLock() {
		db.reloadIfChanged()
		db.looking.Unlock()
	}
	db.total.Inc()
	before := header.Len()
	if err := survivingTruncation(func() error { return db.lookUp(ip, header) }); err != nil {
		db.failures.Inc()
		db.log.Debug("a lookup failed", "error", err)
		return false
	}
	if header.Len() > before {
		db.hits.Inc()
	}
	return true
}

func (db *database) lookUp(ip netip.Addr, header *message.Header) error {
	db.mu.RLock()
	defer db.mu.RUnlock()
	if !ip.IsValid() || ip.Is6() && db.reader.Metadata.IPVersion == 4 {
		return nil
	}
	record := db.reader.Lookup(ip)
	if !record.Found() {
		return record.Err()
	}
	for _, fact := range db.facts {
		value, err := fact.read(record)
		if err != nil {
			return err
		}
		if value = strings.TrimSpace(value); value != "" && httpguts.ValidHeaderFieldValue(value) {
			header.Set(fact.header, value)
		}
	}
	return nil
}

// reloadIfChanged keeps the old database if the new one cannot be read.
func (db *database) reloadIfChanged() {
	db.lastLook.Store(new(time.Now()))
	now, err := os.Stat(db.path)
	if err != nil || os.SameFile(now, db.seen) && now.Size() == db.seen.Size() && now.ModTime().Equal(db.seen.ModTime()) {
		return
	}
	db.seen = now
	reader, err := db.open()
	if err != nil {
		db.reloadFailures.Inc()
		db.log.Warn("the new database cannot be read, so the old one stays; replace the file by renaming a whole one over it", "error", err)
		return
	}
	db.mu.Lock()
	defer db.mu.Unlock()
	_ = db.reader.Close() // Nothing was written.
	db.reader = reader
	db.reloads.Inc()
}
