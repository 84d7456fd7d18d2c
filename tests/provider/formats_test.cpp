// The bytes that docs/protocol.md promises. A change that fails here needs a new wire version.
#include <gtest/gtest.h>

#include <cerrno>

#include "provider/transport/rdma/cm/cm_messages.hpp"
#include "provider/transport/rdma/path/apm.hpp"
#include "provider/transport/rdma/path/rail.hpp"
#include "provider/transport/rdma/verbs/link_messages.hpp"
#include "provider/transport/shm/shm_peer.hpp"

namespace ibwsd {
namespace {

using Bytes = std::vector<std::byte>;

Bytes hex(std::string text) {
  std::erase(text, ' ');
  Bytes bytes;
  for (size_t at = 0; at < text.size(); at += 2) {
    bytes.push_back(static_cast<std::byte>(std::stoi(text.substr(at, 2), nullptr, 16)));
  }
  return bytes;
}

Bytes to_bytes(std::span<const std::byte> bytes) {
  return {bytes.begin(), bytes.end()};
}

Bytes with(Bytes bytes, size_t at, uint8_t value) {
  bytes.at(at) = std::byte{value};
  return bytes;
}

template <typename Message>
int error_of(const Result<Message>& result) {
  return result ? 0 : result.error().code;
}

Token token() {
  Token made{};
  std::ranges::copy(hex("a0a1a2a3a4a5a6a7a8a9aaabacadaeaf"), made.begin());
  return made;
}

const std::string kToken = "a0a1a2a3a4a5a6a7a8a9aaabacadaeaf";
const std::string kPathBytes = "0102030405060708 1112131415161718 2221 3231 03 04 07 12";
const Path kPath{.local = {.guid = {1, 2, 3, 4, 5, 6, 7, 8}},
                 .remote = {.guid = {0x11, 0x12, 0x13, 0x14, 0x15, 0x16, 0x17, 0x18}},
                 .local_lid = 0x2122,
                 .remote_lid = 0x3132,
                 .service_level = 3,
                 .mtu = 4,
                 .rate = 7,
                 .lifetime = 18};

const Bytes kRequest = hex("49575344 10 3412 5000 05 03" + kPathBytes + "01 04030201" + kToken);
const Bytes kReply = hex("49575344 10 04 02" + kPathBytes + kToken);
const Bytes kRejection = hex("49575344 10 05 cdab");
const Bytes kControl = hex("03 01 04030201 1817161514131211 2827262524232221" + kToken);
const Bytes kPathMessage = hex("81 04030201" + kPathBytes);

TEST(Wire, RequestLayout) {
  EXPECT_EQ(encode(Request{0x1234,
                           80,
                           5,
                           Request::Failover::kOffered,
                           kPath,
                           true,
                           4,
                           {std::byte{3}, std::byte{2}, std::byte{1}},
                           token()}),
            kRequest);
  const auto decoded = decode<Request>(kRequest);
  ASSERT_TRUE(decoded);
  EXPECT_EQ(encode(*decoded), kRequest);
}

TEST(Wire, ReplyLayout) {
  EXPECT_EQ(encode(Reply{4, Reply::Failover::kAccepted, kPath, token()}), kReply);
  const auto decoded = decode<Reply>(kReply);
  ASSERT_TRUE(decoded);
  EXPECT_EQ(encode(*decoded), kReply);
}

TEST(Wire, RejectionLayout) {
  EXPECT_EQ(encode(Rejection{Rejection::Cause::kRedirect, 0xabcd}), kRejection);
  const auto decoded = decode<Rejection>(kRejection);
  ASSERT_TRUE(decoded);
  EXPECT_EQ(encode(*decoded), kRejection);
}

TEST(Wire, PaddingIsIgnored) {
  Bytes padded = kRequest;
  padded.resize(92, std::byte{0xff});
  EXPECT_TRUE(decode<Request>(padded));
}

TEST(Wire, ShortMessagesAreRefused) {
  constexpr size_t kHeader = 5;
  const auto check = [](const Bytes& whole, auto decode) {
    for (size_t size = 0; size < whole.size(); ++size) {
      EXPECT_EQ(error_of(decode(std::span(whole).first(size))), size < kHeader ? ENOMSG : EBADMSG);
    }
  };
  check(kRequest, decode<Request>);
  check(kReply, decode<Reply>);
  check(kRejection, decode<Rejection>);
}

TEST(Wire, OtherProgramsAndOtherVersionsAreToldApart) {
  EXPECT_EQ(error_of(decode<Request>(Bytes(56))), ENOMSG);
  EXPECT_EQ(error_of(decode<Reply>(with(kReply, 3, 'X'))), ENOMSG);
  EXPECT_EQ(error_of(decode<Request>(with(kRequest, 4, 1))), EPROTONOSUPPORT);
  EXPECT_EQ(error_of(decode<Rejection>(with(kRejection, 4, 0))), EPROTONOSUPPORT);
}

TEST(Wire, FieldsOutOfRangeAreRefused) {
  EXPECT_EQ(error_of(decode<Request>(with(kRequest, 9, 0))), EBADMSG);
  EXPECT_EQ(error_of(decode<Request>(with(kRequest, 9, 6))), EBADMSG);
  EXPECT_EQ(error_of(decode<Request>(with(kRequest, 10, 4))), EBADMSG);
  EXPECT_EQ(error_of(decode<Reply>(with(kReply, 5, 6))), EBADMSG);
  EXPECT_EQ(error_of(decode<Reply>(with(kReply, 6, 3))), EBADMSG);
  EXPECT_EQ(error_of(decode<Rejection>(with(kRejection, 5, 8))), EBADMSG);
}

TEST(Records, FrameLayout) {
  const RecordFrame control{RecordFrame::Type::kRing, true,   0x01020304, 0x1112131415161718,
                            0x2122232425262728,       token()};
  EXPECT_EQ(to_bytes(control.encode()), kControl);
  EXPECT_EQ(to_bytes(RecordFrame::decode(kControl).value_or(RecordFrame{}).encode()), kControl);
}

TEST(Records, TypesKeepTheirNumbers) {
  using enum RecordFrame::Type;
  int number = 0;
  for (const RecordFrame::Type type :
       {kPropose, kExpecting, kRing, kOpen, kWantRoom, kSwitch, kFinish, kClose, kExiting, kLeave,
        kOpened, kMove, kIdle, kRndvHint, kRndvRts, kRndvAck, kRndvCancel}) {
    EXPECT_EQ(static_cast<int>(type), ++number);
  }
}

TEST(Records, EachKindReadsTheFieldsThatItWrites) {
  for (uint8_t type = 1; type <= uint8_t(RecordFrame::Type::kLast); ++type) {
    const Record record = *record_in({RecordFrame::Type(type), true, 1, 2, 3, {std::byte{4}}});
    const RecordFrame frame = std::visit([](const auto& it) { return it.frame(); }, record);
    EXPECT_EQ(record.index() + 1, type);
    EXPECT_EQ(uint8_t(frame.type), type);
    EXPECT_TRUE(frame.key <= 1 && frame.offset % 2 == 0 && frame.value % 3 == 0) << int{type};
    const auto again = std::visit([](const auto& it) { return it.frame(); }, *record_in(frame));
    EXPECT_EQ(again.encode(), frame.encode());
  }
  EXPECT_FALSE(record_in({}));
}

TEST(Records, ShortOrUnknownFrameIsRefused) {
  EXPECT_FALSE(RecordFrame::decode({}));
  EXPECT_FALSE(RecordFrame::decode(std::span(kControl).first(RecordFrame::kSize - 1)));
  EXPECT_FALSE(RecordFrame::decode(with(kControl, 0, 0)));
  EXPECT_FALSE(RecordFrame::decode(with(kControl, 0, 20)));
}

TEST(Records, ReplayHeaderLayout) {
  const auto bytes = ReplayHeader{std::byte{0x7e}, token(), 2, 0x0102, 0x030405}.encode();
  EXPECT_EQ(to_bytes(bytes), hex("7e" + kToken + "02000000 0201000000000000 0504030000000000"));
  EXPECT_EQ(ReplayHeader::decode(bytes).encode(), bytes);
}

TEST(Records, ImmDataHoldsThirtyBitsOfCreditAndTheQuietBit) {
  EXPECT_EQ(ImmData::of(0x1'ffff'fffe).pack(), 0x3fff'fffe);
  EXPECT_EQ(ImmData::of(5, true).pack(), 0x4000'0005);
  EXPECT_TRUE(ImmData::unpack(0x4000'0005).quiet);
  EXPECT_EQ(ImmData::unpack(0x8000'0005).pack(), 5);
}

TEST(PathMessages, Layout) {
  const PathMessage message{PathMessage::Type::kOffer, 0x01020304, kPath};
  EXPECT_EQ(to_bytes(message.encode()), kPathMessage);
  EXPECT_EQ(to_bytes(PathMessage::decode(kPathMessage).value_or(PathMessage{}).encode()),
            kPathMessage);
}

TEST(RailMessages, LayoutAndRange) {
  const Bytes bytes = hex("90 03 01 0000000000000000 0102030405060708 3412" + kToken +
                          "0000000000000000 0000ffffc0000201 7856");
  const IpoibAddress ipoib{gid_form_of({AF_INET, 0, {192, 0, 2, 1}}), 0x5678};
  EXPECT_EQ(to_bytes(RailMessage{3, true, kPath.local, 0x1234, token(), ipoib}.encode()), bytes);
  EXPECT_EQ(to_bytes(RailMessage::decode(bytes).value_or(RailMessage{}).encode()), bytes);
  EXPECT_FALSE(RailMessage::decode(with(bytes, 1, RailMessage::kMostRails)));
  EXPECT_FALSE(RailMessage::decode(std::span(bytes).first(RailMessage::kSize - 1)));
  EXPECT_FALSE(RailMessage::decode(kControl));
}

TEST(GroupMessages, LayoutAndRange) {
  const Bytes bytes = hex("a7 04030201 08070605" + kToken);
  EXPECT_EQ(
      to_bytes(GroupMessage{GroupMessage::Type::kAdopt, 0x01020304, 0x05060708, token()}.encode()),
      bytes);
  EXPECT_EQ(to_bytes(GroupMessage::decode(bytes).value_or(GroupMessage{}).encode()), bytes);
  EXPECT_FALSE(GroupMessage::decode(with(bytes, 0, 0xa8)));
  EXPECT_FALSE(GroupMessage::decode(with(bytes, 0, 0x9f)));
  EXPECT_FALSE(GroupMessage::decode(std::span(bytes).first(GroupMessage::kSize - 1)));
}

TEST(StreamRecords, TheStreamFollowsTheRecord) {
  Bytes bytes = kControl;
  std::ranges::copy(hex("04030201"), std::back_inserter(bytes));
  const StreamRecord record = StreamRecord::decode(bytes).value_or(StreamRecord{});
  EXPECT_EQ(record.stream, 0x01020304);
  EXPECT_EQ(to_bytes(record.encode()), bytes);
  EXPECT_FALSE(StreamRecord::decode(kControl));
}

TEST(WriteTags, Layout) {
  EXPECT_EQ((WriteTag{0x1234, true, 0x0567}.pack()), 0x12348567);
}

TEST(PathMessages, ShortOrUnknownOnesAreRefused) {
  EXPECT_FALSE(PathMessage::decode(std::span(kPathMessage).first(PathMessage::kSize - 1)));
  EXPECT_FALSE(PathMessage::decode(with(kPathMessage, 0, 0x83)));
  EXPECT_FALSE(PathMessage::decode(kControl));
}

}  // namespace
}  // namespace ibwsd
