#include "data/formats/unsupported.h"

#include "base/util.h"

#define PANDAS(reader)                                                                                       \
    "convert it to Parquet: python3 -c \"import pandas; pandas." reader ".to_parquet('data.parquet')\""
#define JSON_DOCUMENT "one JSON document", "write an object on each line (JSON Lines): jq -c '.[]' FILE"
#define MAGIC(bytes) bytes, sizeof(bytes) - 1

static const struct {
    const char *magic;
    size_t size, offset;
    /* If it is false, the magic counts only in a binary file, since a column may be called ORCID. */
    bool text;
    const char *what, *remedy;
} formats[] = {
    {MAGIC("ARROW1"), 0, false, "an Arrow (Feather) file", PANDAS("read_feather('FILE')")},
    {MAGIC("ORC"), 0, false, "an ORC file", PANDAS("read_orc('FILE')")},
    {MAGIC("Obj\x01"), 0, false, "an Avro file", "export it as CSV"},
    {MAGIC("\xd0\xcf\x11\xe0"), 0, false, "an Excel workbook (xls)", "save the sheet as CSV"},
    {MAGIC("\x89HDF"), 0, false, "an HDF5 file", PANDAS("read_hdf('FILE')")},
    {MAGIC("\x93NUMPY"), 0, false, "a NumPy array (npy)", "write it as a table with numpy.savetxt"},
    {MAGIC("SQLite format 3"), 0, false, "an SQLite database",
     "export it: sqlite3 -header -csv FILE 'select * from TABLE'"},
    {MAGIC("BZh"), 0, false, "compressed with bzip2", "unpack it with bunzip2, or use gzip or zstd"},
    {MAGIC("\xfd\x37zXZ"), 0, false, "compressed with xz", "unpack it with unxz, or use gzip or zstd"},
    {MAGIC("\x04\x22\x4d\x18"), 0, false, "compressed with lz4", "unpack it with unlz4, or use gzip or zstd"},
    {MAGIC("\x1f\x8b"), 0, false, "a gzip file that is damaged or compressed twice", "unpack it with gunzip"},
    {MAGIC("\x28\xb5\x2f\xfd"), 0, false, "compressed twice", "unpack it once"},
    {MAGIC("7z\xbc\xaf"), 0, false, "a 7-Zip archive", "unpack it first"},
    {MAGIC("ustar"), 257, false, "a tar archive", "unpack it with tar -xf"},
    {MAGIC("\x0a\x23\xd7\xce"), 0, false, "MXNet's RecordIO", "export it as CSV or TFRecord"},
    {MAGIC("\x89PNG"), 0, false, "a PNG image", "put the pixels of all the images in one table or IDX file"},
    {MAGIC("\xff\xd8\xff"), 0, false, "a JPEG image",
     "put the pixels of all the images in one table or IDX file"},
    {MAGIC("\x80"), 0, false, "a Python pickle", "if you trust it, load it in Python and write it as CSV"},
    {MAGIC("%PDF-"), 0, true, "a PDF document", "export the table as CSV"},
    {MAGIC("{\""), 0, true, JSON_DOCUMENT},
    {MAGIC("{\n"), 0, true, JSON_DOCUMENT},
    {MAGIC("{\r"), 0, true, JSON_DOCUMENT},
    {MAGIC("[{"), 0, true, JSON_DOCUMENT},
    {MAGIC("[["), 0, true, JSON_DOCUMENT},
    {MAGIC("[\n"), 0, true, JSON_DOCUMENT},
    {MAGIC("[\r"), 0, true, JSON_DOCUMENT},
    {MAGIC("<?xml"), 0, true, "XML", PANDAS("read_xml('FILE')")},
    {MAGIC("<!DOCTYPE"), 0, true, "a web page (HTML)", "download the raw file instead"},
    {MAGIC("<!doctype"), 0, true, "a web page (HTML)", "download the raw file instead"},
    {MAGIC("<html"), 0, true, "a web page (HTML)", "download the raw file instead"},
    {MAGIC("version https://git-lfs"), 0, true, "a Git LFS pointer", "fetch the data with git lfs pull"},
};

/* Text may hold a stray control character, Hive separates cells with Ctrl-A, and fixed-width exports pad
 * their cells with NULs. */
static bool is_binary(kl_text head) {
    size_t size = KL_MIN(head.size, 4096), controls = 0, zeros = 0;
    for (size_t i = 0; i < size; i++) {
        uint8_t c = (uint8_t)head.at[i];
        zeros += !c;
        controls += c > 1 && c < ' ' && (c < '\t' || c > '\r') && c != 0x1a && c != 0x1b;
    }
    return controls * 100 > size || zeros * 4 > size;
}

static bool holds(kl_text head, const char *part) { return memmem(head.at, head.size, part, strlen(part)); }

static kl_code refuse(const char *path, const char *what, const char *remedy, kl_error *err) {
    return kl_fail(err, KL_EDATA, 0, "%s is %s, which Kilter does not read; %s", path, what, remedy);
}

kl_code kl_refuse_unsupported(const char *path, kl_text head, kl_error *err) {
    if (kl_text_starts(head, "PK\x03\x04")) {
        if (holds(head, "xl/") || holds(head, "[Content_Types].xml"))
            return refuse(path, "an Excel workbook (xlsx)",
                          "save the sheet as CSV, or " PANDAS("read_excel('FILE')"), err);
        if (holds(head, "opendocument"))
            return refuse(path, "an OpenDocument spreadsheet", "save it as CSV", err);
        if (holds(head, ".npy"))
            return refuse(path, "a NumPy archive (npz)", "write a table with numpy.savetxt", err);
        return refuse(path, "a zip archive", "unpack it with unzip", err);
    }
    bool binary = is_binary(head), has_zero = memchr(head.at, '\0', KL_MIN(head.size, 512));
    for (size_t i = 0; i < KL_COUNT(formats); i++)
        if ((formats[i].text || binary || has_zero) && head.size >= formats[i].offset + formats[i].size &&
            !memcmp(head.at + formats[i].offset, formats[i].magic, formats[i].size))
            return refuse(path, formats[i].what, formats[i].remedy, err);
    if (!binary) return KL_OK;
    return kl_fail(err, KL_EDATA, 0,
                   "%s, offset 0: neither UTF-8 text nor a binary format that Kilter reads; name a text's "
                   "encoding, as in "
                   "--encoding UTF-16, or the --format of a file whose start is damaged",
                   path);
}
